"""Making a file fail on inputs whose axes of one name differ in size.

onnxruntime takes an axis's name for a promise and never checks it, and our rewrites count on it.
"""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from ..graph.builder import Builder
from ..report import TensorInfo


def enforce_equal_sizes(
    graph: ir.Graph, inputs: Sequence[TensorInfo]
) -> tuple[ir.Value, ir.Value] | None:
    """Gives an input, and the value that the graph now reads for it once the sizes have passed."""
    places: dict[str, list[tuple[ir.Value, int]]] = defaultdict(list)
    for value, spec in zip(graph.inputs, inputs, strict=True):
        for axis, name in enumerate(spec.shape):
            if isinstance(name, str):
                places[name].append((value, axis))
    shared = {name: found for name, found in places.items() if len(found) > 1}
    x = next((x for x in graph.inputs if x.uses()), None)
    if not shared or x is None:
        return None
    op, uses = Builder(graph, graph[0]), list(x.uses())
    shape = op.Shape(x)
    for name, found in shared.items():
        # onnxruntime's error quotes the name of the node.
        with op.annotating(layer=f"every input must have the same {name}"):
            first, *others = (op.Shape(value, start=axis, end=axis + 1) for value, axis in found)
            gaps = op.Abs(op.Sub(op.Concat(*others, axis=0), first))
            shape = op.Add(shape, op.Gather([0], op.reduce("Sum", gaps, [0])))
    checked = op.Reshape(x, shape, allowzero=1)
    for node, index in uses:
        node.replace_input_with(index, checked)
    return x, checked
