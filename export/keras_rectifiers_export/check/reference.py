"""The episodes that any number of files can be held against."""

import abc
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..inputs.samples import Sample
from ..inputs.subject import Subject
from ..interface import Interface
from .episodes import Episode, Step

REJECTED = "Keras rejects them"


class Reference(abc.ABC):
    """Making one runs Keras on the generated inputs. It runs on the sample as that is played.

    Attributes:
        first: A step that the model itself answered: the sample's first, if there is one.
        generated: The episodes with seeded inputs.
        quantities: The names of the inputs that hold amounts, and not ids, flags or text.
        left_out: How many generated examples never became a step, by the reason.
        lacking: What the generated episodes give no evidence for, in the words of `Report.lacks`.
    """

    first: Step

    def __init__(self, subject: Subject, interface: Interface) -> None:
        self.subject, self.interface = subject, interface
        self.generated: list[Episode] = []
        self.quantities: list[str] = []
        self.left_out: Counter[str] = Counter()
        self.lacking: list[str] = []

    @abc.abstractmethod
    def sample_episodes(self, part: Sample | None = None) -> Iterator[Episode]:
        """The whole sample, or a part of it, with the model's answers."""

    @abc.abstractmethod
    def unanswered(self, part: Sample) -> Iterator[Episode]:
        """The same with no answers, for calibration."""

    def episodes(self) -> Iterator[Episode]:
        yield from self.sample_episodes()
        yield from self.generated

    def kept_steps(self) -> list[Step]:
        """The first step, and each generated episode's last, in which a state is at its fullest."""
        last = [list(episode.steps)[-1] for episode in self.generated]
        return [self.first, *(step for step in last if step is not self.first)]

    def only(self, step: Step, rows: np.ndarray) -> Step:
        """The step for those of its examples, or all of it if it can't be cut."""
        return step

    def in_its_own_precision(self) -> list[np.ndarray] | None:
        """The outputs for the first step of a half-precision model, with nothing widened."""
        return None
