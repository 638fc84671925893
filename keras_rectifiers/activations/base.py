"""The behaviour that all of the layers share."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import keras
from keras import ops

from . import arguments as check
from .tensors import Tensor, is_float


class Rectifier(keras.layers.Layer):
    """A layer that applies one function of `keras_rectifiers.functional`.

    A subclass names the function and stores each constructor argument under the argument's own
    name. Those names are the keys of its config, so saved models depend on them.
    """

    function: ClassVar[Any]
    variants: ClassVar[Mapping[str, dict[str, Any]]] = {}  # Further names, with their arguments.
    _setting_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        names = inspect.signature(cls.__init__).parameters
        cls._setting_names = tuple(n for n in names if n not in ("self", "args", "kwargs"))

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check.float_policy(self)
        self.supports_masking = True
        self.built = True  # Dense and its kin never build their activation.

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        x = self._as_float(inputs)
        return type(self).function.unchecked(x, **self._arguments(x, bool(training)))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | keras.saving.serialize_keras_object(self._settings())

    def _as_float(self, x: Tensor) -> Tensor:
        return x if is_float(x) else ops.cast(x, self.compute_dtype)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names}

    def _arguments(self, x: Tensor, training: bool) -> dict[str, Any]:
        """What the function takes besides `x`."""
        return self._settings()
