"""The variables that a model carries from one call to the next."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ..errors import ExportError
from .reader import Reader
from .record import Tensor
from .sources import Source
from .variables import Reading, state_in


class State(NamedTuple):
    """A variable, the names of its input and output in a file, and its value before the export."""

    variable: Any
    input: str
    output: str
    start: np.ndarray


def placeholders(variables: Any) -> dict[int, Tensor]:
    """A `start` for a Reader, in which these variables could hold anything."""
    return {id(v.handle): Tensor(v.dtype, tuple(v.shape)) for v in variables}


def state_of(
    function: Any, read: Callable[[Mapping[int, Tensor]], Reader], source: Source
) -> tuple[State, ...]:
    """`read(start)` reads `function` with those values for its variables."""

    def reading(start: Mapping[int, Tensor]) -> Reading:
        reader = read(start)
        return reader.graph, reader.variables

    first = reading({})
    if (write := state_in(first, reading)) is None:
        return ()
    writes = first[1].writes
    written = {id(v.handle): v for v in function.variables if id(v.handle) in writes}
    start, carried = placeholders(written.values()), dict[int, Tensor]()
    reader = read(start)
    while True:  # The update of one variable may read another.
        used = reader.carrying(carried).read_tensors()
        if (found := {key: x for key, x in start.items() if x in used}) == carried:
            break
        carried = found
    lost = used & (reader.variables.unknowns - set(start.values()))
    if lost or not carried or any(other.handle in used for other in writes.values()):
        raise ExportError(
            f"The layer {write.layer or source.name!r} carries state from one call to the next, "
            "and changes it in a loop, a branch, a table or only in part, which a file can't "
            "follow. Work out the whole new value first, and assign it to the variable once."
        )
    state, counts = [], Counter[str]()
    owners = _owners(source, carried)
    for key in dict.fromkeys([*owners, *carried]):
        layer, variable = owners.get(key) or writes[key].layer or source.name, written[key]
        names = (f"{layer}.{word}.{counts[layer]}" for word in ("state", "new_state"))
        state.append(State(variable, next(names), next(names), np.asarray(variable.numpy())))
        counts[layer] += 1
    return tuple(state)


def _owners(source: Source, keys: Collection[int]) -> dict[int, str]:
    """The layer that holds each variable, in an order that is the same for every trace."""
    owners: dict[int, str] = {}
    for path, layer in [*source.layers.items(), (source.name, source.model)]:
        for item in _items(list(vars(layer).values())):
            variable = item.value if isinstance(item, keras.Variable) else item
            if isinstance(variable, tf.Variable) and id(variable.handle) in keys:
                owners.setdefault(id(variable.handle), path)
    return owners


def _items(held: object) -> list[Any]:
    return [x for part in held for x in _items(part)] if isinstance(held, list | tuple) else [held]
