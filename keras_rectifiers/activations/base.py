"""The behaviour that all of the layers share."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import keras
from keras import ops

from . import arguments as check
from .tensors import Tensor, float_dtype


class Rectifier(keras.layers.Layer):
    """An elementwise layer that applies one function of `keras_rectifiers.functional`.

    A subclass names the function and stores each constructor argument under the argument's own
    name. Those names are the keys of its config, so saved models depend on them.
    """

    function: ClassVar[Callable[..., Tensor]]
    variants: ClassVar[Mapping[str, dict[str, Any]]] = {}  # Further names, with their arguments.

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check.float_policy(self)
        self.supports_masking = True
        self.built = True  # Dense and its kin never build their activation.

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        x = ops.cast(inputs, float_dtype(inputs, self.compute_dtype))
        return type(self).function(x, **self._arguments(x, bool(training)))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | keras.saving.serialize_keras_object(self._settings())

    def _settings(self) -> dict[str, Any]:
        names = inspect.signature(type(self).__init__).parameters
        return {name: getattr(self, name) for name in names if name not in ("self", "kwargs")}

    def _arguments(self, x: Tensor, training: bool) -> dict[str, Any]:
        """What the function takes besides `x`."""
        return self._settings()
