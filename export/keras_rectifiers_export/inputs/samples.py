"""How much of a sample is read, and the form in which it is kept."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from keras_rectifiers.data.reading import Arrays

# A dataset may never end, so reading stops at whichever of these comes first.
MOST_EXAMPLES = 2048
MOST_BYTES = 2**28


@dataclass(frozen=True)
class Sample:
    """The user's examples, in their own dtypes.

    Attributes:
        groups: One array per input in each. A dataset's batches of one shape are one group.
        is_partial: Whether reading stopped before the end of a dataset.
    """

    groups: list[list[np.ndarray]]
    is_partial: bool = False

    @property
    def examples(self) -> int:
        return sum(len(arrays[0]) for arrays in self.groups)


def up_to_the_limit(batches: Iterator[Arrays]) -> tuple[list[Arrays], bool]:
    """The first batches of a dataset, and whether there are more."""
    found, examples, size = list[Arrays](), 0, 0
    for batch in batches:
        if examples >= MOST_EXAMPLES or size >= MOST_BYTES:
            return found, True
        arrays = list(batch.values() if isinstance(batch, dict) else batch)
        found.append(batch)
        examples += max([1, *(len(array) for array in arrays[:1] if array.ndim)])
        size += sum(array.nbytes for array in arrays)
    return found, False
