"""The layers that learn their parameters."""

import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from . import arguments as check
from . import functions, sharing
from .base import Rectifier
from .registry import named
from .tensors import Tensor, like

SMALLEST_THRESHOLD = 1e-6


class TrainableRectifier(Rectifier):
    """A rectifier with weights: one value per channel along `axis`, or one shared if it is None.

    The weights exist from construction when their shape is known by then, that is, when they
    are shared or `channels` is given. Otherwise they are made when the layer is built.

    `stack` is the shape that each weight has before its channels.
    """

    def __init__(
        self,
        parameters: dict[str, tuple[Any, Any, Any]],
        axis: int | None,
        channels: int | None,
        stack: tuple[int, ...] = (),
        is_complete: bool = True,
        **kwargs: Any,
    ) -> None:
        """A subclass that has sublayers to add isn't complete, and builds itself after those."""
        super().__init__(**kwargs)
        self._stack = stack
        self.axis = check.optional_integer("axis", axis)
        self.channels = check.optional_integer("channels", channels)
        if self.channels is not None and (self.axis is None or self.channels < 1):
            raise ValueError(
                "`channels` must be at least 1 and needs an `axis`. "
                f"Received: axis={axis!r}, channels={channels!r}"
            )
        self._parameter_names = tuple(parameters)
        for name, (initializer, regularizer, constraint) in parameters.items():
            if isinstance(initializer, numbers.Real):
                value = check.finite(f"{name}_initializer", initializer)
                initializer = keras.initializers.Constant(value)
            setattr(self, f"{name}_initializer", keras.initializers.get(initializer))
            setattr(self, f"{name}_regularizer", keras.regularizers.get(regularizer))
            setattr(self, f"{name}_constraint", keras.constraints.get(constraint))
        self.built = False
        if is_complete:
            self._build_if_the_shape_is_known()

    def _build_if_the_shape_is_known(self) -> None:
        if self.axis is None or self.channels is not None:
            self.build(None)

    def _has_own_weights(self) -> bool:
        return hasattr(self, self._parameter_names[0])

    def build(self, input_shape: Any) -> None:
        if self._has_own_weights():
            return
        shape: tuple[int, ...] = ()
        if self.axis is not None:
            shape = (self.channels or self._channels_in(input_shape, self.axis),)
            rank = self.axis + 1 if self.axis >= 0 else -self.axis
            self.input_spec = keras.InputSpec(min_ndim=rank, axes={self.axis: shape[0]})
        for name in self._parameter_names:
            options = self._weight_options(name)
            # No autocast: the functions compute half types in float32.
            weight = self.add_weight((*self._stack, *shape), name=name, autocast=False, **options)
            setattr(self, name, weight)

    def load_own_variables(self, store: Any) -> None:
        if not self._has_own_weights() and len(store.keys()):  # An `activation=` that never ran.
            given = self.channels
            self.channels = None if self.axis is None else store["0"].shape[-1]
            self.build(None)
            self.channels = given
        super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | sharing.mark(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return sharing.restore(cls, config, super().from_config)

    def _channels_in(self, input_shape: Any, axis: int) -> int:
        if not -len(input_shape) <= axis < len(input_shape) or input_shape[axis] is None:
            raise ValueError(
                f"{type(self).__name__} learns one value per channel, so `axis` must be an axis "
                "of known size. Choose another, or pass axis=None to share one value. "
                f"Received: axis={axis}, input_shape={tuple(input_shape)}"
            )
        return input_shape[axis]

    def _weight_options(self, name: str) -> dict[str, Any]:
        roles = ("initializer", "regularizer", "constraint")
        options = {role: getattr(self, f"{name}_{role}") for role in roles}
        if type(options["initializer"]) is keras.initializers.Constant:
            # Keras's own would round a float64 weight to float32 on the way.
            value = options["initializer"].value
            options["initializer"] = lambda shape, dtype=None: ops.convert_to_tensor(
                np.full(shape, value, "float64"), dtype
            )
        return options

    def _arguments(self, x: Tensor, training: bool) -> dict[str, Any]:
        weights = {name: getattr(self, name) for name in self._parameter_names}
        if self.axis is None or self.axis == -1:
            return weights
        trailing = len(x.shape) - 1 - self.axis % len(x.shape)
        shape = (*self._stack, -1, *[1] * trailing)
        return {name: ops.reshape(weight, shape) for name, weight in weights.items()}


@named
class PReLU(TrainableRectifier):
    """A leaky ReLU whose slope `alpha` is learned (He et al. 2015)."""

    function = functions.prelu

    def __init__(
        self,
        alpha_initializer: Any = 0.25,
        alpha_regularizer: Any = None,
        alpha_constraint: Any = None,
        axis: int | None = None,
        channels: int | None = None,
        **kwargs: Any,
    ) -> None:
        alpha = (alpha_initializer, alpha_regularizer, alpha_constraint)
        super().__init__({"alpha": alpha}, axis, channels, **kwargs)


@named
class Swish(TrainableRectifier):
    """x·sigmoid(`beta`·x) with a learned beta (Ramachandran et al. 2017)."""

    function = functions.swish

    def __init__(
        self,
        beta_initializer: Any = 1.0,
        beta_regularizer: Any = None,
        beta_constraint: Any = None,
        axis: int | None = None,
        channels: int | None = None,
        **kwargs: Any,
    ) -> None:
        beta = (beta_initializer, beta_regularizer, beta_constraint)
        super().__init__({"beta": beta}, axis, channels, **kwargs)


@named
class StarReLU(TrainableRectifier):
    """`scale`·max(0, x)² + `bias`, both learned (Yu et al. 2022). The weights are in that order."""

    function = functions.star_relu

    def __init__(
        self,
        scale_initializer: Any = functions.STAR_SCALE,
        bias_initializer: Any = functions.STAR_BIAS,
        scale_regularizer: Any = None,
        bias_regularizer: Any = None,
        scale_constraint: Any = None,
        bias_constraint: Any = None,
        axis: int | None = None,
        channels: int | None = None,
        **kwargs: Any,
    ) -> None:
        scale = (scale_initializer, scale_regularizer, scale_constraint)
        bias = (bias_initializer, bias_regularizer, bias_constraint)
        super().__init__({"scale": scale, "bias": bias}, axis, channels, **kwargs)


@named
class JumpReLU(TrainableRectifier):
    """x if x > `threshold`, else 0, with a learned threshold (Rajamanoharan et al. 2024).

    The threshold learns from the inputs within `bandwidth`/2 of it. It is raised to at least
    1e-6 at initialization and after each update, whatever constraint is given.

    `l0` times the mean count of active outputs per example is added to the losses.
    """

    function = functions.jump_relu

    def __init__(
        self,
        threshold_initializer: Any = 0.001,
        threshold_regularizer: Any = None,
        threshold_constraint: Any = None,
        bandwidth: float = 0.001,
        axis: int | None = -1,
        channels: int | None = None,
        l0: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if isinstance(threshold_initializer, numbers.Real):
            check.positive("threshold_initializer", threshold_initializer)
        threshold = (threshold_initializer, threshold_regularizer, threshold_constraint)
        super().__init__({"threshold": threshold}, axis, channels, **kwargs)
        self.bandwidth = check.positive("bandwidth", bandwidth)
        self.l0 = check.non_negative("l0", l0)

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor = None) -> Tensor:
        if self.l0:
            x = self._as_float(inputs)
            active = functions.count_above(x, **self._arguments(x, training), counted=mask)
            examples = ops.maximum(ops.shape(x)[0], 1) if len(x.shape) else 1
            self.add_loss(self.l0 * active / like(examples, active))
        return super().call(inputs)

    def _weight_options(self, name: str) -> dict[str, Any]:
        options = super()._weight_options(name)
        keep_positive = _KeepPositive(options["constraint"])

        def initializer(shape: Any, dtype: Any = None) -> Tensor:
            return _at_least_smallest(options["initializer"](shape, dtype=dtype))

        return options | {"initializer": initializer, "constraint": keep_positive}

    def _arguments(self, x: Tensor, training: bool) -> dict[str, Any]:
        return super()._arguments(x, training) | {"bandwidth": self.bandwidth}


@named
class XIELU(TrainableRectifier):
    """p·x² + `beta`·x if x > 0, else n·(eˣ − 1 − x) + beta·x (Huang and Schlag 2024).

    It learns `alpha_p` and then `alpha_n`, with p = softplus(alpha_p) and
    n = beta + softplus(alpha_n), as published checkpoints store them. p and n start at 0.8.
    """

    function = functions.xielu

    def __init__(
        self,
        beta: float = 0.5,
        alpha_p_initializer: Any = None,
        alpha_n_initializer: Any = None,
        alpha_p_regularizer: Any = None,
        alpha_n_regularizer: Any = None,
        alpha_p_constraint: Any = None,
        alpha_n_constraint: Any = None,
        axis: int | None = None,
        channels: int | None = None,
        **kwargs: Any,
    ) -> None:
        beta = check.finite("beta", beta)
        p = functions.xielu_start(0) if alpha_p_initializer is None else alpha_p_initializer
        n = functions.xielu_start(beta) if alpha_n_initializer is None else alpha_n_initializer
        parameters = {
            "alpha_p": (p, alpha_p_regularizer, alpha_p_constraint),
            "alpha_n": (n, alpha_n_regularizer, alpha_n_constraint),
        }
        super().__init__(parameters, axis, channels, **kwargs)
        self.beta = beta

    def _arguments(self, x: Tensor, training: bool) -> dict[str, Any]:
        return super()._arguments(x, training) | {"beta": self.beta}


@named
class APL(TrainableRectifier):
    """max(0, x) + Σ `a`·max(0, `b` − x) over `hinges` learned pairs (Agostinelli et al. 2015).

    The weights are a and then b, each with a row for each hinge. It starts as ReLU: a is 0, and b
    is spread evenly between −1 and 1, since hinges that start alike would stay alike.
    """

    function = functions.apl

    def __init__(
        self,
        hinges: int = 2,
        axis: int | None = -1,
        channels: int | None = None,
        a_initializer: Any = 0.0,
        b_initializer: Any = None,
        a_regularizer: Any = None,
        b_regularizer: Any = None,
        a_constraint: Any = None,
        b_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        hinges = check.count("hinges", hinges)
        parameters = {
            "a": (a_initializer, a_regularizer, a_constraint),
            "b": (b_initializer, b_regularizer, b_constraint),
        }
        super().__init__(parameters, axis, channels, (hinges,), **kwargs)
        self.hinges = hinges

    def _weight_options(self, name: str) -> dict[str, Any]:
        def spread(shape: Any, dtype: Any = None) -> Tensor:
            places = np.array(functions.hinge_places(shape[0]))
            return ops.convert_to_tensor(np.broadcast_to(places, shape[::-1]).T.copy(), dtype)

        options = super()._weight_options(name)
        if name == "b" and options["initializer"] is None:
            options["initializer"] = spread
        return options


class _KeepPositive(keras.constraints.Constraint):
    def __init__(self, first: Callable[[Tensor], Tensor] | None) -> None:
        self.first = first

    def __call__(self, w: Tensor) -> Tensor:
        return _at_least_smallest(self.first(w) if self.first else w)


def _at_least_smallest(threshold: Tensor) -> Tensor:
    threshold = ops.convert_to_tensor(threshold)
    return ops.maximum(threshold, like(SMALLEST_THRESHOLD, threshold))
