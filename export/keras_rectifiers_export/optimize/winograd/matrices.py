"""The three transforms that give a 4×4 tile of a 3×3 convolution from a 6×6 tile of its input."""

import functools
from typing import NamedTuple

import numpy as np

TILE, WINDOW = 4, 6
# These round less than the usual 0, ±1 and ±2 (Barabasz et al. 2020). The last is at infinity.
_POINTS = np.array([0, 1, -1, 0.5, -2])


class Transforms(NamedTuple):
    """Each takes a flattened square as a column."""

    of_input: np.ndarray
    of_kernel: np.ndarray
    of_output: np.ndarray


@functools.cache
def transforms() -> Transforms:
    """Multiplying polynomials by evaluating and interpolating, transposed to give a correlation."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(WINDOW)).T
    # With the thirds and fifths moved into the kernel's transform, the input's is exact.
    sizes = np.abs(interpolation).min(axis=1, where=np.abs(interpolation) > 1e-9, initial=1)[
        :, None
    ]
    sides = ((interpolation / sizes).round(6), evaluation(3) * sizes, evaluation(TILE).T)
    return Transforms(*(np.kron(side, side).astype("float32") for side in sides))
