"""Every reason for which an error above the plain allowance passes. docs/checking.md lists them.

Each is a function of plain arrays, and says which of the errors it covers.
"""

import enum

import numpy as np

VISIBLE = 0.01  # An error of this share of a tensor's largest value.
HUGE_GAIN = 100  # Inputs with this many times the usual spread.

_NOISE_MARGIN = 2.0
_MOST_FOR_SHORTCUTS = 1e-4
_INNER_FACTOR = 10
_MOST_ON_HUGE_INPUTS = 0.1
_MOST_AS_BEFORE = 1e-3
_UNSTABLE_MARGIN = 4


class Excuse(enum.Enum):
    """Each value is the name in the report."""

    ROUNDING = "rounding"
    SHORTCUT = "fast functions"
    NEAR_TIE = "near tie"
    INNER_LAYER = "inner layer"
    HUGE_INPUTS = "huge inputs"
    INNER_NAN = "inner NaN"
    EARLIER_CHUNKS = "earlier chunks"
    DRIFT = "drift"


def by_rounding(moved: np.ndarray) -> np.ndarray:
    """The further error that a value may have, if noise the size of rounding `moved` it."""
    return _NOISE_MARGIN * np.where(np.isfinite(moved), moved, 0)


def by_shortcut(moved: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The same for noise the size of a runtime's fast sigmoid, which has a limit.

    That is only right to a rounding of 1, and a logarithm of it could be off by any amount.
    """
    return np.fmin(by_rounding(moved), _MOST_FOR_SHORTCUTS * np.fmax(np.abs(expected), 1))


def is_near_tie(moved: np.ndarray) -> np.ndarray:
    """A label, a mask or an index may differ where the noise changed it too."""
    return moved > 0


def in_inner_layer(error: np.ndarray, largest: float, rtol: float) -> np.ndarray:
    """A dead channel is a small difference of large numbers, which no output depends on."""
    return error <= min(_INNER_FACTOR * rtol, VISIBLE) * largest


def on_huge_inputs(error: np.ndarray, largest: float, gain: float) -> np.ndarray:
    """These are tried to find overflow and lost clipping, and no user needs their digits."""
    return (error <= _MOST_ON_HUGE_INPUTS * largest) & (gain >= HUGE_GAIN)


def is_inner_nan(expected: np.ndarray) -> np.ndarray:
    """A file may lose a NaN in a layer and put it back later. Its outputs must have it."""
    return np.isnan(expected)


def is_unstable(wrong: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """The examples that can't be judged, by their counts of visibly wrong and visibly moved values.

    Where a network amplifies rounding, or many scores are tied, a few noisy runs don't show how
    far each single value could move. One value at a jump still can't excuse all the others.
    """
    return (moved > 0) & (wrong <= _UNSTABLE_MARGIN * moved)


def as_in_earlier_chunks(
    error: np.ndarray, explained: float, largest: float, number: int
) -> np.ndarray:
    """Running the noise for each of a stream's hundreds of chunks would take minutes.

    So an error may be as rounding has `explained` it before in that output. The chunks whose
    `number` is a power of two still get their own runs, which keeps small columns in view.
    """
    most = min(_NOISE_MARGIN * explained, _MOST_AS_BEFORE * largest)
    return (error <= most) & (number.bit_count() > 1)


def has_drifted(error: np.ndarray, largest: float) -> np.ndarray:
    """Up to here, a stream may gather rounding, if each chunk is right from the model's state."""
    return error > VISIBLE * largest
