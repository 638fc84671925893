"""Splitting the sample, and what its one part shows of the inputs of each layer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_rectifiers.data.reading import has_equal_rows

from ..check import layers, runners
from ..inputs.samples import Group, Sample

Feed = Mapping[str, np.ndarray]

_ENOUGH_ROWS, _MOST_ROWS = 100, 512
_MOST_PROBES = 16


def rows_to_calibrate(examples: int) -> int:
    return min(max(examples // 4, min(examples // 2, _ENOUGH_ROWS)), _MOST_ROWS)


def sample_needed(judged: int) -> int:
    """The size of a sample that leaves this many examples to judge on."""
    return judged + min(max(math.ceil(judged / 3), _ENOUGH_ROWS), _MOST_ROWS)


def split(sample: Sample) -> tuple[Sample, Sample]:
    """The examples that calibrate, one from each stretch of the sample, and those that judge."""
    # A group whose arrays differ in their rows can't be cut, so it counts as one example.
    counts = [len(arrays[0]) if has_equal_rows(arrays) else 1 for arrays in sample.groups]
    is_chosen, rng = np.zeros(sum(counts), bool), np.random.default_rng(0)
    if wanted := rows_to_calibrate(sum(counts)):
        stretches = np.array_split(np.arange(sum(counts)), wanted)
        is_chosen[[rng.choice(stretch) for stretch in stretches]] = True
    parts: tuple[list[Group], list[Group]] = ([], [])
    for arrays, own in zip(sample.groups, np.split(is_chosen, np.cumsum(counts)), strict=False):
        for part, rows in zip(parts, (own, ~own), strict=True):
            if rows.any():
                part.append(arrays if rows.all() else [array[rows] for array in arrays])
    return Sample(parts[0]), Sample(parts[1])


def probes(feeds: Sequence[Feed], can_be_cut: bool) -> list[Feed]:
    """A few small batches from all over `feeds`, as every layer's input is held at once."""

    def pieces(feed: Feed) -> Iterator[Feed]:
        arrays = list(feed.values())
        if not can_be_cut or not has_equal_rows(arrays):
            yield feed
            return
        rows = min(2**19 // (sum(x[:1].size for x in arrays) or 1) or 1, 32)
        count = math.ceil(len(arrays[0]) / rows)
        yield from ({name: x[i::count] for name, x in feed.items()} for i in range(count))

    found = [piece for feed in feeds for piece in pieces(feed)]
    return found[:: math.ceil(len(found) / _MOST_PROBES)]


class Channels(NamedTuple):
    """Of a layer's input."""

    mean: np.ndarray
    peak: np.ndarray


def observe(
    file: runners.OnnxFile, inputs: Mapping[str, tuple[str, int]], feeds: Sequence[Feed]
) -> dict[str, Channels]:
    """`inputs` has, by node, the name of a value and its axis of channels."""
    copy = layers.Copy(file, [name for name, _ in inputs.values()])
    found: dict[tuple[str, int], list[Channels]] = {place: [] for place in inputs.values()}
    for feed in feeds:
        values = {**feed, **copy.run(feed)}
        for (name, axis), seen in found.items():
            x = np.moveaxis(values[name], axis, -1)
            x = np.nan_to_num(x.reshape(-1, x.shape[-1]), posinf=0, neginf=0)
            mean = x.sum(axis=0, dtype=float) / max(len(x), 1)
            seen.append(Channels(mean, np.abs(x).max(axis=0, initial=0)))
    return {
        node: Channels(
            np.mean([c.mean for c in found[place]], axis=0),
            np.max([c.peak for c in found[place]], axis=0),
        )
        for node, place in inputs.items()
    }
