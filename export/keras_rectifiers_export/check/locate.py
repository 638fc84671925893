"""Finding the first Keras layer whose output an ONNX file doesn't reproduce.

The file's tensors have other names and may have another order of axes, so a layer's output is
looked for by its sorted values among all of the file's intermediate tensors.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import onnx
from keras import tree

from keras_rectifiers.tools.inspection import intercept, walk

from ..source import Source
from .compare import distance, is_float, magnitude
from .files import session_for
from .pairing import Pairing
from .rounding import is_float_tensor


@dataclass
class _Call:
    path: str
    inputs: list[Any]
    outputs: list[Any]


def first_divergence(
    source: Source, pairing: Pairing, inputs: list[np.ndarray], rtol: float
) -> str | None:
    """The path of that layer, or None if the file holds every layer's output."""
    tensors = _file_tensors(pairing, inputs)
    calls = _record(source, inputs)

    def found(tensor: Any) -> bool:
        values = np.sort(np.asarray(tensor), axis=None)
        allowed = rtol * magnitude(values)
        return any((distance(values, other) <= allowed).all() for other in tensors[values.size])

    # An export merges layers, so a missing output is innocent if a later one that needs it is
    # there. A constant output proves nothing about what came before it.
    producers = {
        id(y): index for index, call in reversed(list(enumerate(calls))) for y in call.outputs
    }
    read = {id(x) for call in calls for x in call.inputs}
    vouched: set[int] = set()
    suspect = None
    for index, call in reversed(list(enumerate(calls))):
        present = all(map(found, call.outputs))
        if index in vouched or (present and any(np.ptp(np.asarray(y)) for y in call.outputs)):
            vouched.update(producers.get(id(x), -1) for x in call.inputs)
            if any(id(x) not in producers for x in call.inputs):  # Computed between layers.
                loose = (i for i in range(index) if not read & set(map(id, calls[i].outputs)))
                vouched.update(loose)
        elif not present:
            suspect = call.path
    return suspect


def _record(source: Source, inputs: list[np.ndarray]) -> list[_Call]:
    """The calls of the layers, in the order that they finish."""
    paths = {id(layer): path for path, layer in source.layers.items()}
    for layer in source.layers.values():
        # A cell runs inside a loop, and an inline activation is known by its owner's name.
        hidden = walk(layer).values() if isinstance(layer, keras.layers.RNN) else ()
        for inner in (*hidden, getattr(layer, "activation", None)):
            paths.pop(id(inner), None)
    calls = []

    def floats(structure: Any) -> list[Any]:
        return [x for x in tree.flatten(structure) if is_float_tensor(x) and np.size(x)]

    def around(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        calls.append(_Call(paths[id(layer)], floats([args, kwargs]), floats(outputs)))
        return outputs

    with intercept([x for x in source.layers.values() if id(x) in paths], around):
        source.run(inputs)
    return calls


def _file_tensors(pairing: Pairing, inputs: list[np.ndarray]) -> dict[int, list[np.ndarray]]:
    model = onnx.load(pairing.file.path, format="protobuf")
    exposed = {y.name for y in model.graph.output} | {""}
    inner = [name for node in model.graph.node for name in node.output if name not in exposed]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    results = session_for(model.SerializeToString()).run(None, pairing.feed(inputs))
    by_size = defaultdict(list)
    for result in (*inputs, *results):
        if isinstance(result, np.ndarray) and is_float(result):
            by_size[result.size].append(np.sort(result, axis=None))
    return by_size
