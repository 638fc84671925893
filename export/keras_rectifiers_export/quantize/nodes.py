"""Adding nodes to a file that is finished, whose values have names and no longer any shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.values import operands


class Nodes:
    """`add("Mul", x, array)` makes a node that is named after `owner`, and keeps it in `made`."""

    def __init__(self, model: ir.Model, owner: ir.Node) -> None:
        self.opset, self._graph, self._stem = model.opset_imports[""], model.graph, owner.name
        self.made: list[ir.Node] = []
        self._count = 0

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self.stored(x) for x in inputs]
        self.made.append(node := ir.node(op_type, values, attributes, name=self._name()))
        node.outputs[0].name = node.name
        return node.outputs[0]

    def _name(self) -> str:
        self._count += 1
        return f"{self._stem}/{self._count}"

    def stored(self, array: Any) -> ir.Value:
        array = np.asarray(array)
        tensor = ir.tensor(array.astype("float32") if array.dtype == float else array)
        self._graph.register_initializer(value := ir.val(self._name(), const_value=tensor))
        return value

    def along_rows(self, op_type: str, x: ir.Value) -> ir.Value:
        if self.opset < 18 and op_type != "ReduceSum":
            return self(op_type, x, axes=[-1])
        return self(op_type, x, np.array([-1]))

    def branch(self, build: Callable[[], ir.Value]) -> ir.Graph:
        """The nodes that `build` adds, as a graph for an If."""
        start, result = len(self.made), build()
        nodes, self.made = self.made[start:], self.made[:start]
        result.dtype = ir.DataType.FLOAT
        return ir.Graph([], [result], nodes=nodes, name=self._name())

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
