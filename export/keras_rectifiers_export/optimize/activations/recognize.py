"""Telling which activation a formula is by what it computes, however it was typed.

A few values of the formula give each candidate's parameters. The candidate is accepted if it
agrees with the formula, to within the rounding of float32 constants, from one end of float32 to
the other, on both sides of every point where any step changes sign or any comparison turns, and
on NaN and the infinities. It must also round no worse than the formula does.
"""

import functools
from collections.abc import Iterator

import numpy as np

from .kinds import FAR, KINDS, Activation, Samples
from .regions import Formula

_ROUNDING = 5e-7


@functools.lru_cache(maxsize=4096)
def recognize(formula: Formula) -> Activation | None:
    if not formula.compares_only_x():
        return None
    with np.errstate(all="ignore"):
        x = _probes(formula)
        y = formula(x)
        # log(1 + exp(x)) is still Softplus, though it overflows.
        known = np.isfinite(y) | (np.abs(x) <= FAR)
        x, y = x[known], y[known]
        for guess in _guesses(formula, x, y):
            if _agrees(guess, x, y) and _agrees_beyond_numbers(guess, formula):
                return guess if _rounds_alike(guess, formula, x, y) else None
    return None


def _agrees_beyond_numbers(guess: Activation, formula: Formula) -> bool:
    """A guard against NaN or infinity stays, and so does a NaN that goes through."""
    x = np.array([np.nan, np.inf, -np.inf])
    ours = guess.scale * guess.kind.curve(x, *guess.parameters) + guess.shift
    theirs = formula(x)
    same = np.isclose(ours, theirs, rtol=_ROUNDING, atol=0, equal_nan=True)
    return bool(same[0] and (same | np.isnan(theirs)).all())


def _rounds_alike(guess: Activation, formula: Formula, x: np.ndarray, y: np.ndarray) -> bool:
    # A gate typed with exp keeps the digits of its tail, which the Sigmoid op doesn't.
    used = {op_type for op_type, _, _ in formula.steps}
    if guess.kind.is_gate and not used & {"Erf", "Erfc", "Sigmoid", "Tanh"}:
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
    points = formula([-FAR, -1, 0, 1, FAR / 2, FAR])
    threshold = float(x[np.argmax(y != points[0]) - 1])
    samples = Samples._make([*points, 0.0 if abs(threshold) < 1e-37 else threshold])
    for kind in KINDS:
        parameters = tuple(n if kind.jumps else _snap(n) for n in kind.parameters(samples))
        scale, shift = _snap(kind.scale(samples)), _float32(kind.shift(samples))
        if scale and np.isfinite([scale, shift, *parameters]).all() and kind.allows(*parameters):
            yield Activation(kind, parameters, scale, shift)


def _float32(number: float) -> float:
    return float(np.float32(number))


def _snap(number: float) -> float:
    return 1.0 if abs(number - 1) < _ROUNDING / 2 else _float32(number)


def _agrees(guess: Activation, x: np.ndarray, y: np.ndarray) -> bool:
    def curve(x: np.ndarray) -> np.ndarray:
        return guess.scale * guess.kind.curve(x, *guess.parameters)

    value = curve(x)
    allowed = _ROUNDING * (np.abs(value) + abs(guess.shift))
    allowed += 1e-15 * abs(guess.scale) * (1 + np.abs(x))  # The evaluation's own rounding.
    if not guess.kind.jumps:  # A rounded inner constant acts like a rounded x.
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
