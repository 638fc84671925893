"""Argument checks shared by the functions and the layers. Each returns the clean value."""

import math
import numbers
from typing import Any

import keras
import numpy as np


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"`{name}` must be a finite number. Received: {name}={value!r}")
    return float(value)


def positive(name: str, value: object) -> float:
    number = finite(name, value)
    if number <= 0:
        raise ValueError(f"`{name}` must be greater than 0. Received: {name}={value!r}")
    return number


def non_negative(name: str, value: object) -> float:
    number = finite(name, value)
    if number < 0:
        raise ValueError(f"`{name}` must be 0 or more. Received: {name}={value!r}")
    return number


def parameter(name: str, value: object) -> Any:
    """A finite number, or a tensor as it is."""
    return finite(name, value) if isinstance(value, numbers.Real | str) else value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"`{name}` must be an integer. Received: {name}={value!r}")
    return int(value)


def optional_integer(name: str, value: object) -> int | None:
    return None if value is None else integer(name, value)


def count(name: str, value: object) -> int:
    if (number := integer(name, value)) < 1:
        raise ValueError(f"`{name}` must be at least 1. Received: {name}={value!r}")
    return number


def runs_in(shape: tuple[int | None, ...], pieces: int, axis: int) -> int | None:
    if not -len(shape) <= axis < len(shape) or (shape[axis] or 0) % pieces:
        raise ValueError(
            "Maxout needs an `axis` whose size is a multiple of `pieces`. Make the layer before "
            f"it that many times wider. Received: pieces={pieces}, axis={axis}, input_shape={shape}"
        )
    size = shape[axis]
    return None if size is None else size // pieces


def float_policy(layer: Any) -> None:
    if not keras.backend.is_float_dtype(layer.compute_dtype):
        raise ValueError(
            f"{type(layer).__name__} needs a floating-point dtype, or its results would be "
            f"truncated. Received: dtype={layer.compute_dtype!r}"
        )


def slope_range(lower: object, upper: object) -> tuple[float, float]:
    low, high = finite("lower", lower), finite("upper", upper)
    if 0 <= low < high < 1:
        return low, high
    message = f"RReLU needs 0 <= lower < upper < 1. Received: lower={lower!r}, upper={upper!r}"
    if min(low, high) > 1 and low != high:
        message += (
            ". The bounds are slopes, not the paper's divisors: "
            f"pass lower=1/{max(low, high):g}, upper=1/{min(low, high):g}"
        )
    raise ValueError(message)


def gelu_form(name: str, approximate: object) -> str:
    if isinstance(approximate, bool | np.bool_):
        return "tanh" if approximate else "none"
    if approximate not in ("none", "tanh", "sigmoid"):
        raise ValueError(
            f'`{name}` must be "none", "tanh", "sigmoid", True (tanh) or False (none). '
            f"Received: {name}={approximate!r}"
        )
    return str(approximate)
