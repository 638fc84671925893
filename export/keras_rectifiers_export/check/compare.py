"""Deciding whether a file's tensors for one batch are Keras's."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..aliases import TfTensor
from ..capture.record import Tensor
from ..capture.replay import Watch, replay, run_op
from . import instability, rounding, ties
from .cases import Case
from .policy import LIMITS, Policy, is_float
from .undefined import undefined_rows

_NOISE_MARGIN = 2.0  # A file may be off by this many times what the noise moves a value.
# The most that a runtime's coarser functions may cost, as a share of 1 or of a larger value.
_MOST_FOR_SHORTCUTS = 1e-4
_SMALL = 2**14
Action = Callable[["Difference", np.ndarray], None]


def magnitude(array: np.ndarray) -> float:
    if not is_float(array):
        return 0.0
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def distance(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """|difference|: 0 for the same NaN or infinity on both sides, infinite for one side only."""
    if expected.dtype.kind in "OSU":
        return np.where(as_text(expected) == as_text(actual), 0.0, np.inf)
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


def as_text(array: np.ndarray) -> np.ndarray:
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

    Attributes:
        excused_places, excused_errors: The elements that only rounding explains.
    """

    def __init__(
        self,
        expected: np.ndarray,
        actual: np.ndarray,
        allowed: Any,
        pick: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self.pick, self.shape = pick, expected.shape
        self.other_shape = actual if actual.shape != expected.shape else None
        actual = expected if self.other_shape is not None else actual
        error = distance(expected, actual)
        allowed = np.broadcast_to(allowed, error.shape)
        is_off = error > allowed
        self._largest_allowed = float(error.max(initial=0, where=~is_off))
        self.places = np.flatnonzero(is_off)
        self.expected, self.actual, self.error, self.least = (
            array.flat[self.places] for array in (expected, actual, error, allowed)
        )
        self.allowed, self.exact = self.least, self.expected
        self.excused_places, self.excused_errors = self.places[:0], self.error[:0]

    def __bool__(self) -> bool:
        return self.other_shape is not None or bool(self.places.size)

    @property
    def largest(self) -> float:
        errors = (self.error, self.excused_errors)
        return max(self._largest_allowed, *(float(error.max(initial=0)) for error in errors))

    def keep(self, chosen: np.ndarray) -> None:
        """Leave out the other elements, as if they had never been compared."""
        for name in ("places", "expected", "exact", "actual", "error", "least", "allowed"):
            setattr(self, name, getattr(self, name)[chosen])

    def excuse(self, chosen: np.ndarray) -> None:
        """An infinity or a NaN on one side only is never excused."""
        if is_float(self.expected):
            chosen = chosen & np.isfinite(self.error)
        self.excused_places = np.concatenate([self.excused_places, self.places[chosen]])
        self.excused_errors = np.concatenate([self.excused_errors, self.error[chosen]])
        self.keep(~chosen)

    def measure_noise_from(self, exact: np.ndarray) -> None:
        """The noise moves the record's values, which needn't be those of `predict`."""
        if (exact := self.pick(exact)).shape == self.shape:
            self.exact = exact.flat[self.places]

    def allow_for(self, noisy: np.ndarray, is_limited: bool) -> None:
        """Widen each element's allowance by what the noise did to that very element."""
        noisy = self.pick(noisy)
        if (other := self.other_shape) is not None:  # A tie decided how many there are.
            if (
                noisy.shape == other.shape
                and (distance(noisy, other) <= 1e-3 * magnitude(noisy)).all()
            ):
                self.other_shape = None
        elif noisy.shape == self.shape:
            moved = distance(self.exact, noisy.flat[self.places])
            if not is_float(self.expected):
                self.excuse(moved > 0)
                return
            moved = _NOISE_MARGIN * np.where(np.isfinite(moved), moved, 0)
            if is_limited:
                moved = np.fmin(moved, _MOST_FOR_SHORTCUTS * np.fmax(np.abs(self.exact), 1))
            self.allowed = np.maximum(self.allowed, self.least + moved)
            self.excuse(self.error <= self.allowed)

    def describe(self, other: str = "the file") -> str:
        if self.other_shape is not None:
            shape = list(self.other_shape.shape)
            return f"its shape is {shape} in {other} and {list(self.shape)} in Keras"
        worst = np.argmax(self.error)
        at = list(map(int, np.unravel_index(self.places[worst], self.shape)))
        limit = f", where {self.allowed[worst]:.1e} is allowed" if is_float(self.expected) else ""
        ours, theirs = self.expected[worst], self.actual[worst]
        return f"at {at} Keras gives {ours!s} and {other} {theirs!s}{limit}"


def allowance(expected: np.ndarray, policy: Policy) -> Any:
    """What passes without asking whether rounding explains it."""
    if not is_float(expected):
        return 0.0
    own = expected.dtype.name
    return LIMITS[policy.precision(own)].rtol * scales(expected) + policy.smallest(own)


def unexplained(
    case: Case,
    differences: Sequence[tuple[Tensor, Difference]],
    policy: Policy,
    by_rounding: bool = True,
) -> list[Difference]:
    """The differences for which there is no excuse. Each excuse is only looked into if needed."""

    def left() -> dict[Tensor, list[Difference]]:
        found: dict[Tensor, list[Difference]] = {}
        for tensor, difference in differences:
            if difference:
                found.setdefault(tensor, []).append(difference)
        return found

    def show(key: Hashable, run: Callable[[Watch], object], action: Action) -> None:
        """Hand each difference that is left its tensor's value in that run."""
        waiting, outputs = left(), set(case.trace.graph.outputs)
        kept = case.small_outputs.setdefault(key, {})

        def watch(tensor: Tensor, value: TfTensor) -> None:
            if tensor in outputs and tensor.size <= _SMALL:
                kept[tensor] = np.asarray(value)
            for difference in waiting.get(tensor, ()):
                action(difference, np.asarray(value))

        if kept.keys() >= waiting.keys():
            for tensor in waiting:
                watch(tensor, kept[tensor])
        else:
            run(watch)

    if case.is_generated and left():  # Nobody asked for these inputs, and Keras can't do them all.
        rows = undefined_rows(case, policy)
        for _, difference in differences:
            _leave_out(rows, difference)
    if by_rounding and left():
        if case.is_predicted:
            exact = functools.partial(replay, case.trace.graph, case.inputs, run_op)
            show("exact", exact, Difference.measure_noise_from)
        # What a runtime's shortcuts add to the rounding is only allowed up to a limit.
        for coarse in (True, False) if rounding.has_coarse_ops(case) else (False,):
            allow = functools.partial(Difference.allow_for, is_limited=coarse)
            for number, run in enumerate(rounding.noisy_runs(case, policy, coarse)):
                show((policy.dtype, coarse, number), run, allow)
    if by_rounding and case.is_generated and left():
        moves = instability.largest_moves(case, set(left()))
        for tensor, difference in differences:
            if difference.shape[:1] == (case.rows,) and difference.places.size:
                examples = np.unravel_index(difference.places, difference.shape)[0]
                difference.excuse(difference.error <= _NOISE_MARGIN * moves[tensor][examples])
    if by_rounding and left() and (ranked := ties.after_a_ranking(case.trace.graph) & set(left())):
        rows = ties.reordered_rows(case, policy)
        for difference in (d for tensor, d in differences if tensor in ranked):
            difference.excuse(_is_in(rows, difference))
    return [difference for _, difference in differences if difference]


def _is_in(rows: np.ndarray, difference: Difference) -> np.ndarray:
    """For each element that differs, whether it may belong to one of these examples."""
    if difference.shape[:1] == rows.shape and difference.places.size:
        return rows[np.unravel_index(difference.places, difference.shape)[0]]
    return np.full(difference.places.shape, rows.any())


def _leave_out(rows: np.ndarray, difference: Difference) -> None:
    difference.keep(~_is_in(rows, difference))
    if rows.any():
        difference.other_shape = None
