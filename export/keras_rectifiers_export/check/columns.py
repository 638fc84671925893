"""The errors of a quantized file in each column of an output, against that column's spread."""

import math
from typing import NamedTuple

import numpy as np

from .decisions import Z
from .difference import distance


class Estimate(NamedTuple):
    """A root-mean-square error. Its square is known to within `doubt`."""

    value: float
    doubt: float

    @property
    def interval(self) -> tuple[float, float]:
        return math.sqrt(max(self.value**2 - self.doubt, 0)), math.sqrt(self.value**2 + self.doubt)

    def growth_needed(self, limit: float) -> float:
        """How many times larger a sample like this one must be to show that it is in the limit."""
        return (self.doubt / max(limit**2 - self.value**2, limit**2 / 10, 1e-300)) ** 2


class Columns:
    """A tally over the last axis. Every example has the same weight."""

    def __init__(self) -> None:
        # By width, and summed over the examples: 1, then each one's mean of y, y², y ≠ 0 and
        # error², and the square of the last.
        self._sums: dict[int, np.ndarray] = {}
        self._origins: dict[int, np.ndarray] = {}  # Taken off y, so that y² keeps its digits.
        self._by_example: list[float] = []

    def add(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        if not ours.size:
            return
        width = ours.shape[-1] if ours.ndim > 1 else 1
        y = np.nan_to_num(ours.astype(float), posinf=0, neginf=0).reshape(len(ours), -1, width)
        error = np.square(distance(ours, theirs).astype(float)).reshape(y.shape).mean(1)
        moved = y - self._origins.setdefault(width, y[0, 0].copy())
        means = [part.mean(1) for part in (moved, moved**2, y != 0)]
        sums = np.stack([np.ones_like(error), *means, error, error**2]).sum(axis=1)
        self._sums[width] = self._sums.get(width, 0) + sums
        self._by_example += error.mean(1).tolist()

    @property
    def width(self) -> int:
        return max(self._sums, default=0)

    def estimates(self, least: float) -> tuple[Estimate, Estimate]:
        """For the worst column on its own spread, and for all of them on their common one.

        A spread counts as no less than the share `least` of the median one.
        """
        if not self._sums:
            return Estimate(0, 0), Estimate(0, 0)
        sums = np.concatenate(list(self._sums.values()), axis=1)
        _, shift, square, active, error, fourth = sums / sums[0]
        mean, variance = shift + np.concatenate(list(self._origins.values())), square - shift**2
        # Float32 itself is no better than this on a column that never varies.
        own = np.maximum(variance, 1e-10 * mean**2)
        # A unit that seldom fires has no spread to speak of.
        own = np.maximum(own, np.median(own) * np.where(active < 0.1, 1, least**2))
        with np.errstate(all="ignore"):
            worst = np.argmax(np.where(error > 0, error / own, 0))
            scatter = fourth[worst] - error[worst] ** 2
            common = max(variance.mean() + mean.var(), 1e-10 * np.mean(mean**2))
            each = np.array(self._by_example)
            return (
                _estimate(error[worst], scatter / sums[0, worst], own[worst]),
                _estimate(each.mean(), each.var() / len(each), common),
            )


def _estimate(square: float, its_variance: float, spread_squared: float) -> Estimate:
    if not square:
        return Estimate(0.0, 0.0)
    doubt = np.nan_to_num(Z * np.sqrt(np.fmax(its_variance, 0)) / spread_squared, posinf=0)
    return Estimate(float(np.sqrt(np.divide(square, spread_squared))), float(doubt))
