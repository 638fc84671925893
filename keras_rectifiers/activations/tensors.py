"""What every activation function does to its input before the formula sees it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import keras
import numpy as np
from keras import ops

Tensor = Any
Function = TypeVar("Function", bound=Callable[..., Tensor])

register = keras.saving.register_keras_serializable(package="keras_rectifiers")


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def float_dtype(x: Tensor, default: str) -> str:
    """The dtype of an activation of `x`: its own, or `default` for integers and booleans."""
    return dtype_of(x) if keras.backend.is_float_dtype(x.dtype) else default


def like(value: Tensor, x: Tensor) -> Tensor:
    """`value` in the dtype of `x`. `ops.cast`, and JAX, take a Python number through float32."""
    if isinstance(value, keras.Variable) or ops.is_tensor(value):
        return ops.cast(value, dtype_of(x))
    exact = np.asarray(value, "float64") if dtype_of(x) == "float64" else value
    return ops.convert_to_tensor(exact, dtype_of(x))


def activation(*, widen: bool) -> Callable[[Function], Function]:
    """Register a formula with Keras and hand it a floating-point tensor.

    With `widen`, half types are computed in float32 and rounded once. A formula that only
    selects is exact in any dtype and needs none.
    """

    def decorate(formula: Function) -> Function:
        parameters = list(inspect.signature(formula).parameters)[1:]

        @functools.wraps(formula)
        def function(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if keras.backend.is_keras_tensor(x):
                # One node per activation, which `swap_activations` can find again.
                arguments = dict(zip(parameters[: len(args)], args, strict=True), **kwargs)
                dtype = float_dtype(x, keras.config.floatx())
                return keras.layers.Lambda(function, arguments=arguments, dtype=dtype)(x)
            x = ops.convert_to_tensor(x)
            dtype = float_dtype(x, keras.config.floatx())
            working = "float32" if widen and dtype != "float64" else dtype
            return ops.cast(formula(ops.cast(x, working), *args, **kwargs), dtype)

        return cast(Function, register(function))

    return decorate
