"""Telling which activation a formula is by what it computes, however it was typed.

A few values of the formula give each candidate's parameters. The candidate is accepted if it
agrees with the formula, to within the rounding of float32 constants, from one end of float32 to
the other, on both sides of every point where any step changes sign or any comparison turns, and
on NaN and the infinities. It must also round no worse than the formula does.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .regions import Formula, erf, sigmoid

_ROUNDING = 5e-7
_FAR = 512.0  # Every candidate is a straight line or a parabola by here, and exp still fits.


@dataclass(frozen=True)
class Activation:
    """scale·kind(x, *parameters) + shift.

    An `accurate` ELU keeps its digits near 0. A `guarded` one takes NaN for a negative number.
    """

    kind: str
    parameters: tuple[float, ...]
    scale: float
    shift: float
    accurate: bool = False
    guarded: bool = False


def _relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


_CURVES: dict[str, Callable[..., np.ndarray]] = {
    "relu": _relu,
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "thresholded_relu": lambda x, threshold: np.where(x > threshold, x, 0),
    "trec": lambda x, threshold: np.where(x <= threshold, 0, x),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "celu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x / alpha)),
    "softplus": lambda x: np.logaddexp(0, x),
    "silu": lambda x: x * sigmoid(x),
    "swish": lambda x, beta: x * sigmoid(beta * x),
    "flatten_t_swish": lambda x: _relu(x) * sigmoid(x),
    "dsilu": lambda x: sigmoid(x) * (1 + x * sigmoid(-x)),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "hard_sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "squared_relu": lambda x: _relu(x) ** 2,
    "xielu": lambda x, p, n, beta: np.where(
        x > 0, x * (p * x + beta), n * np.expm1(x) + (beta - n) * x
    ),
}
_GATES = ("dsilu", "gelu", "gelu_tanh", "silu", "swish")
_JUMPS = ("thresholded_relu", "trec")  # They differ on NaN alone.


@functools.lru_cache(maxsize=4096)
def recognize(formula: Formula) -> Activation | None:
    if not formula.compares_only_x():
        return None
    with np.errstate(all="ignore"):
        x = _probes(formula)
        y = formula(x)
        # log(1 + exp(x)) is still Softplus, though it overflows.
        known = np.isfinite(y) | (np.abs(x) <= _FAR)
        x, y = x[known], y[known]
        for guess in _guesses(formula, x, y):
            if _agrees(guess, x, y) and _agrees_beyond_numbers(guess, formula):
                return guess if _rounds_alike(guess, formula, x, y) else None
    return None


def _agrees_beyond_numbers(guess: Activation, formula: Formula) -> bool:
    """A guard against NaN or infinity stays, and so does a NaN that goes through."""
    x = np.array([np.nan, np.inf, -np.inf])
    seen = np.where(np.isnan(x) & guess.guarded, -1, x)
    ours = guess.scale * _CURVES[guess.kind](seen, *guess.parameters) + guess.shift
    theirs = formula(x)
    same = np.isclose(ours, theirs, rtol=_ROUNDING, atol=0, equal_nan=True)
    return bool(same[0] and (same | np.isnan(theirs)).all())


def _rounds_alike(guess: Activation, formula: Formula, x: np.ndarray, y: np.ndarray) -> bool:
    # A gate typed with exp keeps the digits of its tail, which the Sigmoid op doesn't.
    used = {op_type for op_type, _, _ in formula.steps}
    if guess.kind in _GATES and not used & {"Erf", "Erfc", "Sigmoid", "Tanh"}:
        return False
    rounded = formula.values(x, "float32")[-1]
    error = np.abs(rounded - y)
    # (x + 2²³) − 2²³ is x to float64, and a way to round in float32.
    if (error > 1e-4 * (np.abs(y) + abs(guess.scale)))[np.abs(x) < 80].any():
        return False
    # Where the shift cancels, as in ELU + 1, the form would lose what the formula keeps.
    small = (np.abs(y) < abs(guess.shift) / 64) & (np.abs(y) > 1e-30)
    return not small.any() or bool((error[small] > 1e-5 * np.abs(y[small])).any())


def _guesses(formula: Formula, x: np.ndarray, y: np.ndarray) -> Iterator[Activation]:
    left, minus_one, zero, one, half_way, right = formula([-_FAR, -1, 0, 1, _FAR / 2, _FAR])
    slope = (right - half_way) / (_FAR / 2)

    def guess(
        kind: str, *parameters: float, scale: float = slope, shift: float = zero
    ) -> Activation:
        return Activation(kind, tuple(map(_snap, parameters)), _snap(scale), _float32(shift))

    for kind in ("relu", "silu", "flatten_t_swish", "gelu", "gelu_tanh", "mish", "hard_swish"):
        yield guess(kind)
    yield guess("softplus", shift=left)
    yield guess("squared_relu", scale=one - zero)
    for kind in ("dsilu", "hard_sigmoid"):
        yield guess(kind, scale=right - left, shift=left)
    for kind in ("elu", "celu"):
        yield guess(kind, (zero - left) / slope)
    if _snap(abs(leak := (zero - minus_one) / slope)) != 1:  # Not x itself, nor |x|.
        yield guess("leaky_relu", leak)
    gate = (one - zero) / slope
    yield guess("swish", np.log(gate / (1 - gate)))
    yield dataclasses.replace(guess("flatten_t_swish"), guarded=True)
    yield dataclasses.replace(guess("squared_relu", scale=one - zero), guarded=True)
    p = (right - 2 * half_way + zero) * 2 / _FAR**2
    beta = one - zero - p
    yield guess("xielu", p, (left - zero + beta * _FAR) / (_FAR - 1), beta, scale=1)
    threshold = float(x[np.argmax(y != left) - 1])
    threshold = 0.0 if abs(threshold) < 1e-37 else threshold
    for kind in _JUMPS:
        yield Activation(kind, (threshold,), _snap(slope), _float32(left))


def _float32(number: float) -> float:
    return float(np.float32(number))


def _snap(number: float) -> float:
    return 1.0 if abs(number - 1) < _ROUNDING / 2 else _float32(number)


def _agrees(guess: Activation, x: np.ndarray, y: np.ndarray) -> bool:
    if not guess.scale or not np.isfinite([guess.scale, guess.shift, *guess.parameters]).all():
        return False
    if guess.kind in ("celu", "swish") and guess.parameters[0] <= 0:
        return False
    if guess.kind == "xielu":  # Its form takes n·x from beta·x, which cancels if they are close.
        p, n, beta = guess.parameters
        if min(p, beta) < 1e-6 or beta > min(1, 0.8 * n):
            return False

    def curve(x: np.ndarray) -> np.ndarray:
        return guess.scale * _CURVES[guess.kind](x, *guess.parameters)

    value = curve(x)
    allowed = _ROUNDING * (np.abs(value) + abs(guess.shift))
    allowed += 1e-15 * abs(guess.scale) * (1 + np.abs(x))  # The evaluation's own rounding.
    if guess.kind not in _JUMPS:  # A rounded inner constant acts like a rounded x.
        allowed += np.abs(curve(x * (1 + _ROUNDING)) - curve(x * (1 - _ROUNDING)))
    return bool((np.abs(y - value - guess.shift) <= allowed).all())


def _probes(formula: Formula) -> np.ndarray:
    """Sorted float32 numbers, with two neighbours around each change of sign in the formula."""
    grid = np.concatenate([[0], np.geomspace(1e-6, 3.4e38, 100), np.arange(0.125, 12, 0.125)])
    # Read as integers, consecutive positive float32 numbers differ by 1.
    order = grid.astype("float32").view("int32").astype("int64")
    order = np.union1d(-order, order)
    while True:
        x = np.sign(order) * np.abs(order).astype("int32").view("float32").astype(float)
        signs = np.nan_to_num(np.sign(np.array(formula.margins(x), float)))
        gaps = np.diff(order)
        split = np.flatnonzero((np.diff(signs) != 0).any(axis=0) & (gaps > 1))
        # A step that is all rounding noise, such as x − (x + 1 − 1), changes sign without end.
        if not split.size or order.size > 4000:
            return x
        order = np.union1d(order, order[split, None] + gaps[split, None] * np.arange(16) // 16)
