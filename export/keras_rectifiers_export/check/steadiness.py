"""Keeping count of the errors that passed though anyone could see them."""

import math
from collections import Counter

import numpy as np

from ..report import Report
from .difference import Difference
from .episodes import Kind, Step
from .excuses import VISIBLE

_RARE = 0.05  # Up to this share of the answers, such errors are near ties and no instability.


class Steadiness:
    """By the output's name. An answer is one example's numbers, or one label.

    Only the user's sample counts if there is one, since generated inputs can upset any network.
    """

    def __init__(self, has_sample: bool) -> None:
        self._kind = Kind.SAMPLE if has_sample else Kind.ORDINARY
        self._answers: Counter[str] = Counter()
        self._off: Counter[str] = Counter()
        self._drifted: dict[str, list[int]] = {}

    def see(self, name: str, step: Step, difference: Difference, scale: float) -> None:
        if step.kind is self._kind:
            places = difference.passed_places[difference.passed_errors > VISIBLE * scale]
            off, answers = _answers_at(places, difference, step.rows)
            self._answers[name] += answers
            self._off[name] += off

    def see_drift(
        self, name: str, number: int, step: Step, difference: Difference, drifted: np.ndarray
    ) -> None:
        off, answers = _answers_at(difference.places[drifted], difference, step.rows)
        if off > _RARE * answers or difference.other_shape is not None:
            self._drifted.setdefault(name, []).append(number + 1)

    def admit(self, report: Report) -> None:
        for name, off in (+self._off).items():
            count = f"{off:,} of {self._answers[name]:,} answers"
            if off > _RARE * self._answers[name]:
                report.lacks(
                    f"for {name!r}: {count} are visibly off, and rounding moves Keras's own as "
                    "far. The model is too unstable on these inputs to tell a right file from a "
                    "wrong one."
                )
            else:
                report.add_note(
                    f"For {name!r}, {count} are visibly off. Rounding moves Keras's own as far "
                    "there, as it does at a near tie."
                )
        for name, chunks in self._drifted.items():
            if len(chunks) > 1:
                report.lacks(
                    f"for {name!r}: each chunk is right from Keras's state, but with its own the "
                    f"file drifts away, from chunk {chunks[0]} on. Rounding builds up in this "
                    "model's state, so reset that more often."
                )
            else:
                report.add_note(
                    f"In chunk {chunks[0]} of a stream, {name!r} is visibly off. That chunk is "
                    "right from Keras's state, as happens at a near tie."
                )


def _answers_at(places: np.ndarray, difference: Difference, rows: int) -> tuple[int, int]:
    """How many answers have one of these places, and how many answers there are."""
    if difference.is_float and difference.is_by_example(rows):
        return int(difference.examples_with(places, rows).sum()), rows
    return places.size, math.prod(difference.shape)
