"""Reading and editing onnx-ir graphs: the few steps that every pass needs."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

_UNARY = (
    "Abs Cast Ceil Celu Clip Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN "
    "LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign "
    "Sqrt Swish Tanh ThresholdedRelu"
)
_BROADCASTING = (
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow PRelu Sub "
    "Sum Where Xor"
)
ELEMENTWISE = frozenset(f"{_UNARY} {_BROADCASTING}".split())

_numbers = itertools.count()


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def variables(node: ir.Node) -> list[ir.Value]:
    return [value for value in operands(node) if constant(value) is None]


def broadcasts_into(array: np.ndarray, value: ir.Value) -> bool:
    """Whether `array` is known to broadcast against `value` without enlarging it."""
    sizes = list(value.shape or ())
    pairs = zip(reversed(array.shape), reversed(sizes), strict=False)
    return array.ndim <= len(sizes) and all(n in (1, m) for n, m in pairs)


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def behind_identities(value: ir.Value) -> ir.Value:
    while node := made_by(value, "Identity"):
        value = operands(node)[0]
    return value


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads `value`, if it reads it once and nothing else can see it."""
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def live_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes of every graph, Loop bodies too, skipping those removed along the way."""
    for graph in list(model.graphs()):
        for node in list(graph):
            if node.graph is not None:
                yield node


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make every reader of `old` read `new`, and drop what only computed `old`."""
    if old.is_graph_output():
        # An output needs a value of its own: `new` may be an input or another output.
        new = Builder(old.producer()).Identity(new)
    if new.shape is None:
        new.shape = old.shape
    if new.type is None:
        new.type = old.type
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    prune(old)


def prune(value: ir.Value) -> None:
    """Remove the nodes that led only to `value`, if nothing reads it."""
    stack = [value]
    while stack:
        node = stack.pop().producer()
        if node is None or node.graph is None:
            continue
        if not any(output.uses() or output.is_graph_output() for output in node.outputs):
            stack += operands(node)
            node.graph.remove(node, safe=True)


class Builder:
    """`op.Mul(x, 2.0)` adds a node just before `anchor`. Numbers become float32 constants."""

    def __init__(self, anchor: ir.Node | None) -> None:
        assert anchor is not None and anchor.graph is not None
        self.anchor, self.graph = anchor, anchor.graph

    def value(self, item: Any) -> ir.Value | None:
        if item is None or isinstance(item, ir.Value):
            return item
        array = np.float32(item) if isinstance(item, int | float) else item
        tensor = ir.tensor(np.asarray(array), name=f"new_{next(_numbers)}")
        value = ir.val(tensor.name, tensor.dtype, np.shape(array), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        def add(*inputs: Any, **attributes: Any) -> ir.Value:
            values = [self.value(item) for item in inputs]
            name = f"new_{next(_numbers)}"
            node = ir.node(op_type, values, attributes, name=name)
            node.metadata_props.update(self.anchor.metadata_props)
            node.outputs[0].name = name
            self.graph.insert_before(self.anchor, node)
            return node.outputs[0]

        return add
