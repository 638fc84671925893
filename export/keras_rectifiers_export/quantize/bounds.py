"""The range of each input within which the convolutions' fixed scales hold."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .calibration import Feed

_MOST_HEADROOM = 1 / 8  # Of the range, on each side.
_HEADROOM_PER_TAIL = 4


class Bounds(NamedTuple):
    """Each array is one number, or one for each channel with as many axes as the input.

    Attributes:
        axes: All but the first, and the channels' if each has its own range.
        seen_low, seen_high: The extremes of the calibration.
        low, high: With room for the examples that a larger sample would have had.
    """

    axes: tuple[int, ...]
    seen_low: np.ndarray
    seen_high: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def stretched(self, x: np.ndarray) -> np.ndarray:
        """An input of the calibration, scaled so that those reach `low` and `high`."""
        seen = self.seen_high - self.seen_low
        factor = np.divide(self.high - self.low, seen, out=np.ones_like(seen), where=seen > 0)
        values = self.low + (x - self.seen_low) * factor
        return (np.rint(values) if x.dtype.kind in "iu" else values).astype(x.dtype)


def of_input(arrays: Sequence[np.ndarray], channel_axis: int | None) -> Bounds:
    rank = arrays[0].ndim
    axes = tuple(axis for axis in range(1, rank) if axis != channel_axis)
    lows, highs = [], []
    for x in arrays:
        values, is_finite = x.astype("float32"), np.isfinite(x)
        lows.append(values.min(axes, keepdims=True, where=is_finite, initial=np.inf))
        highs.append(values.max(axes, keepdims=True, where=is_finite, initial=-np.inf))
    seen_low, below = _extreme(-np.concatenate(lows))
    seen_high, above = _extreme(np.concatenate(highs))
    seen_low, width = -seen_low, seen_high + seen_low
    if channel_axis is not None and 2 * width.min() >= seen_high.max() - seen_low.min():
        return of_input(arrays, None)  # One range for channels that are alike is faster to test.
    low = seen_low - np.minimum(_HEADROOM_PER_TAIL * below, _MOST_HEADROOM * width)
    high = seen_high + np.minimum(_HEADROOM_PER_TAIL * above, _MOST_HEADROOM * width)
    if arrays[0].dtype.kind in "iu":
        limits = np.iinfo(arrays[0].dtype)
        low, high = np.maximum(low, limits.min), np.minimum(high, limits.max)
    return Bounds(axes, seen_low, seen_high, low, high)


def _extreme(by_example: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest, and how far that is above most examples' own. For pixels that is 0."""
    largest = np.nan_to_num(by_example.max(axis=0, keepdims=True), neginf=0)
    known = np.where(np.isfinite(by_example), by_example, largest)
    return largest, largest - np.quantile(known, 0.9, axis=0, keepdims=True).astype("float32")


def with_headroom(feeds: Sequence[Feed], bounds: Mapping[str, Bounds]) -> list[Feed]:
    """The feeds, and then again at the bounds, so that every inner range has that room too."""
    wider = {
        name: x
        for name, x in bounds.items()
        if (x.low < x.seen_low).any() or (x.high > x.seen_high).any()
    }
    if not wider:
        return list(feeds)
    stretched = [{**feed, **{n: x.stretched(feed[n]) for n, x in wider.items()}} for feed in feeds]
    return [*feeds, *stretched]
