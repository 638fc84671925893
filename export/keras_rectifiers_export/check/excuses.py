"""Keeping count of the visible errors that rounding excused, so that the report admits them."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ..report import Report
from .cases import Case
from .compare import Difference
from .policy import VISIBLE, is_float

_RARE = 0.05  # Up to this share of the answers, such errors are near ties and no instability.


@dataclass
class Excuses:
    """By the output's name. An answer is one example's numbers, or one label."""

    _answers: Counter[str] = field(default_factory=Counter)
    _off: Counter[str] = field(default_factory=Counter)
    _unusual: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, case: Case, difference: Difference, scale: float) -> None:
        places, answers = difference.excused_places, math.prod(difference.shape)
        if is_float(difference.expected):
            places = places[difference.excused_errors > VISIBLE * scale]
            if difference.shape[:1] == (case.rows,) and answers:
                places, answers = np.unique(places // (answers // case.rows)), case.rows
        if case.is_ordinary:
            self._answers[name] += answers
            self._off[name] += places.size
        elif places.size:
            self._unusual.setdefault(name, case.label)

    def admit(self, report: Report) -> None:
        for name, off in (+self._off).items():
            count = f"{off:,} of {self._answers[name]:,} answers"
            if off > _RARE * self._answers[name]:
                report.inconclusive = True
                report.notes.append(
                    f"The check is inconclusive for {name!r}: {count} are visibly off, and "
                    "rounding moves Keras's own as far. The model is too unstable on these "
                    "inputs to tell a right file from a wrong one."
                )
            else:
                report.notes.append(
                    f"For {name!r}, {count} are visibly off. Rounding moves Keras's own as far "
                    "there, as it does at a near tie."
                )
        report.notes += [
            f"On unusual inputs ({label}), {name!r} is visibly off in places. Rounding moves "
            "Keras's own answers as far there."
            for name, label in self._unusual.items()
            if not self._off[name]
        ]
