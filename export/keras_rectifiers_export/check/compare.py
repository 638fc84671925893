"""Deciding whether a file's outputs for one batch are Keras's."""

from dataclasses import dataclass

import numpy as np

from ..source import Source
from . import rounding
from .cases import Case

# onnxruntime's Sigmoid is accurate to a rounding of 1, not of its result.
_SIGMOID_ERROR = 2.5e-7


@dataclass
class Tolerance:
    """|error| may be atol + rtol·scale, where the scale is an output's largest magnitude."""

    dtype: str
    rtol: float
    atol: float
    allow_for_rounding: bool
    ordinary_scales: list[float]
    sigmoid_outputs: list[bool]

    def scale(self, index: int, expected: np.ndarray) -> float:
        # An output that saturates towards 0 on extreme inputs keeps its ordinary scale.
        return max(magnitude(expected), self.ordinary_scales[index])

    def allowed(self, index: int, expected: np.ndarray) -> float:
        if not is_float(expected):
            return 0.0
        floor = _SIGMOID_ERROR if self.sigmoid_outputs[index] and self.allow_for_rounding else 0.0
        return self.atol + self.rtol * self.scale(index, expected) + floor


@dataclass
class Difference:
    """One output's errors on one batch, and how much each may be."""

    expected: np.ndarray
    actual: np.ndarray
    error: np.ndarray
    allowed: np.ndarray

    @property
    def wrong(self) -> np.ndarray:
        return self.error > self.allowed


def is_float(array: np.ndarray) -> bool:
    return "float" in array.dtype.name


def magnitude(array: np.ndarray) -> float:
    if not is_float(array):
        return 0.0
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def distance(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """|difference|: 0 for the same NaN or infinity on both sides, infinite for one side only."""
    if expected.dtype.kind in "OSU":
        return np.where(expected == actual, 0.0, np.inf)
    a, b = expected.astype(float), actual.astype(float)
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, error)


def compare(
    source: Source, case: Case, actual: list[np.ndarray], tolerance: Tolerance
) -> list[Difference]:
    """The differences. The costly excuses for them are looked into only if some are too large."""
    differences = []
    for index, (ours, theirs) in enumerate(zip(case.expected, actual, strict=True)):
        error = distance(ours, theirs)
        if case.generated and is_float(ours):  # Nobody asked for this input, and Keras can't do it.
            error = np.where(np.isfinite(ours), error, 0.0)
        allowed = np.full(error.shape, tolerance.allowed(index, ours))
        differences.append(Difference(ours, theirs, error, allowed))

    if case.generated and _any_wrong(differences):
        rows = rounding.overflowing_rows(source, case, tolerance.dtype)
        for difference in differences:
            if difference.error.shape[:1] == rows.shape:
                difference.error[rows] = 0

    if tolerance.allow_for_rounding and _any_wrong(differences):
        base = [difference.allowed for difference in differences]
        for outputs in rounding.nudged_runs(source, case, tolerance.dtype):
            for difference, output, least in zip(differences, outputs, base, strict=True):
                if output.shape == difference.expected.shape:
                    moved = _largest_per_row(distance(difference.expected, output), case.rows)
                    difference.allowed = np.maximum(difference.allowed, least + 2 * moved)
            if not _any_wrong(differences):
                break
    return differences


def _any_wrong(differences: list[Difference]) -> bool:
    return any(difference.wrong.any() for difference in differences)


def _largest_per_row(moved: np.ndarray, rows: int) -> np.ndarray:
    first = int(moved.shape[:1] == (rows,))
    finite = np.where(np.isfinite(moved), moved, 0.0)
    return finite.max(axis=tuple(range(first, moved.ndim)), keepdims=True, initial=0)
