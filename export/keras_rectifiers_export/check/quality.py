"""How far a quantized file is from its model. Its errors are a matter of degree."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..findings import Finding
from . import compare
from .cases import Case
from .pairing import Pairing
from .policy import is_float

# An output this narrow may hold separate quantities, such as a price and a probability.
_FEW_COLUMNS = 8


@dataclass(frozen=True)
class Quality:
    """By output. `errors` are what `rtol` limits."""

    errors: dict[str, float]
    agreement: dict[str, float]
    largest: float

    @property
    def worst(self) -> tuple[str, float]:
        return max(self.errors.items(), key=lambda item: item[1])


def measure(pairing: Pairing, names: list[str], cases: Iterable[Case]) -> Quality:
    tallies = [_Tally() for _ in names]
    for case in cases:
        for name, tally, ours, theirs in zip(
            names, tallies, case.expected, pairing.run(case.inputs), strict=True
        ):
            if ours.shape != theirs.shape:
                raise Finding(
                    f"The output {name!r} has shape {list(theirs.shape)} in the file and "
                    f"{list(ours.shape)} in Keras ({case})."
                )
            tally.add(ours, theirs)
    by_name = dict(zip(names, tallies, strict=True))
    return Quality(
        {name: tally.error() for name, tally in by_name.items()},
        {name: tally.agreed / tally.rows for name, tally in by_name.items() if tally.are_scores},
        max(tally.largest for tally in tallies),
    )


class _Tally:
    def __init__(self) -> None:
        self.rows = self.agreed = self.count = self.wrong = 0
        self.largest, self.are_scores, self.sum_to_one = 0.0, True, True
        self.columns: dict[int, np.ndarray] = {}  # By width: count, Σy, Σy² and Σerror².

    def add(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        error = compare.distance(ours, theirs).astype(float)
        self.largest = max(self.largest, float(error.max(initial=0)))
        if not is_float(ours):
            self.count, self.wrong = self.count + error.size, self.wrong + int((error > 0).sum())
            self.are_scores = False
            return
        width = ours.shape[-1] if ours.ndim > 1 else 1
        y = np.nan_to_num(ours.astype(float), posinf=0, neginf=0).reshape(-1, width)
        sums = np.stack([np.ones_like(y), y, y**2, error.reshape(y.shape) ** 2]).sum(axis=1)
        self.columns[width] = self.columns.get(width, 0) + sums
        self.sum_to_one &= bool(width > 1 and y.min() >= 0 and np.allclose(y.sum(1), 1, atol=1e-3))
        self.are_scores &= width > 1 and (ours.ndim == 2 or self.sum_to_one)
        self.rows += len(y)
        self.agreed += int((y.argmax(1) == theirs.reshape(y.shape).argmax(1)).sum())

    def error(self) -> float:
        """The RMS error over the spread of Keras's values, or the share of labels that differ."""
        if not self.columns:
            return self.wrong / max(self.count, 1)
        sums = np.concatenate(list(self.columns.values()), axis=1)
        if self.sum_to_one or sums.shape[1] > _FEW_COLUMNS:
            sums = sums.sum(axis=1, keepdims=True)
        _, mean, square, error = sums / sums[0]
        # A value that hardly varies is held to a hundredth of its size.
        spread = np.maximum(square - mean**2, 1e-4 * square)
        with np.errstate(all="ignore"):
            return float(np.sqrt(np.where(error > 0, error / spread, 0)).max())
