"""Deciding whether a file's tensors for one batch are Keras's."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..capture.record import Tensor
from ..capture.replay import Rejected, replay
from . import instability, rounding
from .policy import LIMITS, Policy, is_float
from .reference import Case

_NOISE_MARGIN = 2.0  # A file may be off by this many times what the noise moves a value.


def magnitude(array: np.ndarray) -> float:
    if not is_float(array):
        return 0.0
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def distance(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """|difference|: 0 for the same NaN or infinity on both sides, infinite for one side only."""
    if expected.dtype.kind in "OSU":
        return np.where(_text(expected) == _text(actual), 0.0, np.inf)
    if not is_float(expected):
        with np.errstate(invalid="ignore"):
            gap = np.abs(expected.astype(float) - actual.astype(float))
        return np.where(expected == actual, 0.0, np.fmax(gap, 1))
    dtype: Any = np.float64 if 8 in (expected.itemsize, actual.itemsize) else np.float32
    a, b = expected.astype(dtype, copy=False), actual.astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.asarray(np.abs(a - b))
    if np.isnan(error.max(initial=0)):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        error = np.where(same, 0, np.where(np.isnan(error), np.inf, error))
    return error


def _text(array: np.ndarray) -> np.ndarray:
    decode = np.vectorize(
        lambda x: x.decode(errors="replace") if isinstance(x, bytes) else x, [object]
    )
    return decode(array)


def scales(expected: np.ndarray) -> np.ndarray:
    """Each element's scale: the least, over the axes, of the largest magnitude in its slice.

    So a large column, row or channel sets no scale for a small one.
    """
    sizes = np.abs(expected).astype(np.promote_types(expected.dtype, "float32"), copy=False)
    if not np.isfinite(sizes.max(initial=0)):
        sizes = np.where(np.isfinite(sizes), sizes, 0)
    others = [tuple(a for a in range(sizes.ndim) if a != axis) for axis in range(sizes.ndim)]
    profiles = (sizes.max(axis=axes, keepdims=True, initial=0) for axes in others)
    return functools.reduce(np.minimum, profiles) if sizes.ndim else np.asarray(sizes)


class Difference:
    """The elements of one tensor that differ by more than is allowed so far.

    `pick` takes the part of Keras's tensor that the file holds.
    """

    def __init__(
        self,
        tensor: Tensor,
        expected: np.ndarray,
        actual: np.ndarray,
        allowed: Any,
        pick: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self.tensor, self.pick, self.shape = tensor, pick, expected.shape
        self.other_shape = actual if actual.shape != expected.shape else None
        actual = expected if self.other_shape is not None else actual
        error = distance(expected, actual)
        self.largest = float(
            error[np.isfinite(expected)].max(initial=0)
            if _has_gaps(expected)
            else error.max(initial=0)
        )
        allowed = np.broadcast_to(allowed, error.shape)
        self.places = np.flatnonzero(error > allowed)
        self.expected, self.actual, self.error, self.least = (
            array.flat[self.places] for array in (expected, actual, error, allowed)
        )
        self.allowed = self.least

    def __bool__(self) -> bool:
        return self.other_shape is not None or bool(self.places.size)

    def keep(self, chosen: np.ndarray) -> None:
        for name in ("places", "expected", "actual", "error", "least", "allowed"):
            setattr(self, name, getattr(self, name)[chosen])

    def allow_for(self, noisy: np.ndarray) -> None:
        """Widen each element's allowance by what the noise did to that very element."""
        noisy = self.pick(noisy)
        if (other := self.other_shape) is not None:  # A tie decided how many there are.
            if (
                noisy.shape == other.shape
                and (distance(noisy, other) <= 1e-3 * magnitude(noisy)).all()
            ):
                self.other_shape = None
        elif noisy.shape == self.shape:
            moved = distance(self.expected, noisy.flat[self.places])
            moved = _NOISE_MARGIN * moved if is_float(self.expected) else np.where(moved, np.inf, 0)
            self.allowed = np.maximum(self.allowed, self.least + moved)
            self.keep(self.error > self.allowed)

    def __str__(self) -> str:
        if self.other_shape is not None:
            other = list(self.other_shape.shape)
            return f"its shape is {other} in the file and {list(self.shape)} in Keras"
        worst = np.argmax(self.error)
        at = list(map(int, np.unravel_index(self.places[worst], self.shape)))
        limit = f", where {self.allowed[worst]:.1e} is allowed" if is_float(self.expected) else ""
        ours, theirs = self.expected[worst], self.actual[worst]
        return f"at {at} Keras gives {ours!s} and the file {theirs!s}{limit}"


def _has_gaps(array: np.ndarray) -> bool:
    return is_float(array) and not np.isfinite(array).all()


def allowance(expected: np.ndarray, policy: Policy) -> Any:
    """What passes without asking whether rounding explains it."""
    if not is_float(expected):
        return 0.0
    own = expected.dtype.name
    return LIMITS[policy.precision(own)].rtol * scales(expected) + policy.smallest(own)


def unexplained(
    case: Case, differences: Sequence[Difference], policy: Policy, by_rounding: bool = True
) -> list[Difference]:
    """The differences for which there is no excuse. Each excuse is only looked into if needed."""
    left = [difference for difference in differences if difference]
    if case.generated and left:  # Nobody asked for these inputs, and Keras can't do them all.
        rows, _ = rounding.undefined_rows(case, policy)
        for difference in left:
            places, size = difference.places, int(np.prod(difference.shape))
            if difference.shape[:1] == rows.shape and size:
                difference.keep(~rows[places // (size // len(rows))])
            elif rows.any():
                difference.keep(np.zeros(places.shape, bool))
                difference.other_shape = None
            if is_float(difference.expected):
                difference.keep(np.isfinite(difference.expected))
        left = list(filter(None, left))
    for step, inputs in rounding.noisy_steps(case, policy) if left and by_rounding else ():
        waiting: dict[Tensor, list[Difference]] = {}
        for difference in left:
            waiting.setdefault(difference.tensor, []).append(difference)

        def watch(tensor: Tensor, value: Any, waiting: Any = waiting) -> None:
            for difference in waiting.get(tensor, ()):
                difference.allow_for(np.asarray(value))

        with contextlib.suppress(Rejected):  # The noise may push an index out of its table.
            replay(case.trace.graph, inputs, step, watch)
        if not (left := list(filter(None, left))):
            break
    if left and by_rounding and case.generated:
        moves = instability.largest_moves(case, {difference.tensor for difference in left})
        for difference in left:
            if difference.shape[:1] == (case.rows,) and difference.places.size:
                examples = np.unravel_index(difference.places, difference.shape)[0]
                widest = _NOISE_MARGIN * moves[difference.tensor][examples]
                difference.keep(difference.error > widest)
    return list(filter(None, left))
