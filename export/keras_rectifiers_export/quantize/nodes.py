"""Adding nodes to a file that is finished, whose values have names and no longer any shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.values import operands


class Nodes:
    """`add("Mul", x, array)` makes a node whose name begins with `stem`, and keeps it in `made`."""

    def __init__(self, model: ir.Model, stem: str | None) -> None:
        self.opset, self._graph, self._stem = model.opset_imports[""], model.graph, stem
        self.made: list[ir.Node] = []
        self._count = 0

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, 1, **attributes).outputs[0]

    def node(self, op_type: str, inputs: Sequence[Any], outputs: int, **attributes: Any) -> ir.Node:
        values = [x if isinstance(x, ir.Value) else self.stored(x) for x in inputs]
        node = ir.node(op_type, values, attributes, num_outputs=outputs, name=self.new_name())
        for number, y in enumerate(node.outputs):
            y.name = f"{node.name}/{number}" if number else node.name
        self.made.append(node)
        return node

    def new_name(self) -> str:
        self._count += 1
        return f"{self._stem}/{self._count}"

    def stored(self, array: Any) -> ir.Value:
        array = np.asarray(array)
        tensor = ir.tensor(array.astype("float32") if array.dtype == float else array)
        self._graph.register_initializer(value := ir.val(self.new_name(), const_value=tensor))
        return value

    def reduce(self, op_type: str, x: ir.Value, axes: Sequence[int] = (-1,)) -> ir.Value:
        if self.opset < 18 and op_type != "ReduceSum":
            return self(op_type, x, axes=list(axes))
        return self(op_type, x, np.array(axes))

    def branch(self, build: Callable[[], ir.Value]) -> ir.Graph:
        """The nodes that `build` adds for one float32 result, as a graph for an If."""
        return self.branches(lambda: [build()], [ir.TensorType(ir.DataType.FLOAT)])

    def branches(self, build: Callable[[], list[ir.Value]], types: Sequence[Any]) -> ir.Graph:
        """The same for several results of any types."""
        start, results = len(self.made), build()
        nodes, self.made = self.made[start:], self.made[:start]
        for result, kind in zip(results, types, strict=True):
            result.type = kind
        return ir.Graph([], results, nodes=nodes, name=self.new_name())

    def copy_of(self, node: ir.Node, inputs: Sequence[Any] = ()) -> ir.Value:
        """The same op, with these in place of its first inputs."""
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        return self(node.op_type, *inputs, *operands(node)[len(inputs) :], **attributes)

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        """Put the new nodes in the place of `node`. `result` takes the name of its output."""
        old = node.outputs[0]
        self._graph.insert_before(node, self.made)
        result.name, result.type, result.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        self._graph.remove(node, safe=True)
