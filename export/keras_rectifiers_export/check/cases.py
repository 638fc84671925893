"""One batch of inputs with Keras's answer to it."""

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from ..capture.record import Tensor
from ..capture.trace import Trace


class Kind(enum.Enum):
    SAMPLE = enum.auto()  # A part of the user's sample.
    ORDINARY = enum.auto()  # Generated, with the usual values, at any size but 0.
    EMPTY = enum.auto()  # Generated, with an axis of length 0.
    UNUSUAL = enum.auto()  # Generated, with edge values or enlarged ones.


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        label: What the report calls it.
        expected: The outputs: the model's own if `is_predicted`, and else the record's.
        gain: The size of its values, relative to ordinary ones.
        repeats: How many of its last rows only fill a batch of a fixed size.
        small_outputs: What each replay so far gave, as the record and the file need the same ones.
    """

    kind: Kind
    label: str
    inputs: list[np.ndarray]
    expected: list[np.ndarray]
    get_trace: Callable[[], Trace] = field(repr=False)
    is_predicted: bool = False
    gain: float = 1.0
    repeats: int = 0
    small_outputs: dict[Hashable, dict[Tensor, np.ndarray]] = field(
        default_factory=dict, repr=False
    )

    @property
    def trace(self) -> Trace:
        """The record for these shapes. Most of a sample never needs one."""
        return self.get_trace()

    @property
    def is_generated(self) -> bool:
        return self.kind is not Kind.SAMPLE

    @property
    def is_ordinary(self) -> bool:
        return self.kind in (Kind.SAMPLE, Kind.ORDINARY)

    @property
    def rows(self) -> int:
        return len(self.inputs[0])

    def __str__(self) -> str:
        return f"{self.label}, shape {', '.join(str(list(x.shape)) for x in self.inputs[:4])}"
