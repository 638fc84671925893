"""Changing a graph without leaving dead nodes or losing its marks."""

import onnx_ir as ir

from . import marks
from .values import bodies, operands


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make every reader of `old` read `new`, which equals it, and drop what only computed `old`."""
    if new is old:
        return
    marks.move(old, new)
    if new.shape is None:
        new.shape = old.shape
    for node, index in list(old.uses()):
        node.replace_input_with(index, new)
    if old.is_graph_output():
        _replace_output(old, new)
    prune(old)


def _replace_output(old: ir.Value, new: ir.Value) -> None:
    """An output needs a value of its own, made in its own graph."""
    graph, maker = old.graph, new.producer()
    assert isinstance(graph, ir.Graph)
    for index in [i for i, output in enumerate(graph.outputs) if output is old]:
        own = new
        if maker is None or maker.graph is not graph or new.is_graph_output():
            graph.append(identity := ir.node("Identity", [new]))
            own = identity.outputs[0]
            own.type, own.shape = new.type, new.shape
        graph.outputs[index] = own


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    old = node.inputs[index]
    node.replace_input_with(index, value)
    if old is not None:
        prune(old)


def prune(value: ir.Value) -> None:
    """Remove the nodes that led only to `value`, if nothing reads it."""
    stack = [value]
    while stack:
        node = stack.pop().producer()
        if node is None or node.graph is None:
            continue
        if not any(output.uses() or output.is_graph_output() for output in node.outputs):
            marks.hand_back(node)
            stack += operands(node)
            for inner in (n for body in bodies(node) for n in body.all_nodes()):
                stack += operands(inner)
                inner.resize_inputs(0)
            node.graph.remove(node, safe=True)


def remove_unused(model: ir.Model) -> None:
    for node in reversed(list(model.graph.all_nodes())):
        if node.graph is not None and node.outputs:
            prune(node.outputs[0])
