"""The sizes that a model accepts, and which of its dynamic axes must be equal."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from ..report import TensorInfo
from .signature import BATCH

Sizes = Mapping[str, int]  # By the name of a dynamic axis.
Shapes = tuple[tuple[int, ...], ...]
# How far Keras gets with inputs of these sizes: a count of ops, or infinity if it accepts them.
Attempt = Callable[[Sizes], float]

_SIZES_TO_TRY = (12, 32, 64, 128, 256, 1024, 4096, 16384)
_MOST_ELEMENTS = 2**22


def names(inputs: Sequence[TensorInfo]) -> list[str]:
    """The dynamic axes, but for the batch."""
    found = (n for spec in inputs for n in spec.shape if isinstance(n, str) and n != BATCH)
    return list(dict.fromkeys(found))


def shapes(inputs: Sequence[TensorInfo], sizes: Sizes) -> Shapes:
    return tuple(
        tuple(n if isinstance(n, int) else sizes[str(n)] for n in spec.shape) for spec in inputs
    )


def sizes_of(inputs: Sequence[TensorInfo], found: Sequence[Sequence[int]]) -> dict[str, int]:
    return {
        name: size
        for spec, shape in zip(inputs, found, strict=True)
        for name, size in zip(spec.shape, shape, strict=True)
        if isinstance(name, str)
    }


def smallest_accepted(inputs: Sequence[TensorInfo], attempt: Attempt) -> dict[str, int] | None:
    for size in _SIZES_TO_TRY:
        sizes = dict.fromkeys(names(inputs), size) | {BATCH: 1}
        if size > _SIZES_TO_TRY[0] and sum(map(math.prod, shapes(inputs, sizes))) > _MOST_ELEMENTS:
            break
        if not names(inputs) or attempt(sizes) == math.inf:
            return sizes
    return None


def tie(inputs: Sequence[TensorInfo], base: Sizes, attempt: Attempt) -> list[TensorInfo]:
    """`inputs`, with one name for the axes whose size Keras only lets change together."""
    waiting = names(inputs)
    renamed: dict[str, str] = {}
    while len(waiting) > 1:
        first = waiting.pop(0)
        peers = [name for name in waiting if base[name] == base[first]]
        # A mask may be too long and not too short, and a model may have a longest length.
        for size in (base[first] * 2, base[first] // 2) if peers else ():
            # A size of 1 would broadcast.
            if size > 1 and (group := _needed_with(first, peers, size, base, attempt)):
                renamed |= dict.fromkeys(group, first)
                waiting = [name for name in waiting if name not in group]
                break
    return [
        dataclasses.replace(spec, shape=tuple(renamed.get(str(n), n) for n in spec.shape))
        for spec in inputs
    ]


def _needed_with(
    first: str, peers: list[str], size: int, base: Sizes, attempt: Attempt
) -> list[str]:
    """The peers that must take this size too for `first` to have it."""

    def progress(group: Sequence[str]) -> float:
        return attempt({**base, **dict.fromkeys((first, *group), size)})

    reached, group = progress([]), list[str]()
    if reached == math.inf or progress(peers) < math.inf:
        return []
    while reached < math.inf:
        gains = ((name, progress([*group, name])) for name in peers if name not in group)
        helper, reached = next((gain for gain in gains if gain[1] > reached), ("", reached))
        if not helper:  # One op, such as a concatenation, needs several of them at once.
            group = list(peers)
            for name in peers:
                if progress([other for other in group if other != name]) == math.inf:
                    group.remove(name)
            break
        group.append(helper)
    return group
