"""The last step: the model's own interface, and an order and names that never vary."""

import itertools
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from ..report import TensorInfo
from .graphs import behind_identities, operands


def finish(model: ir.Model, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
    _sort(model.graph)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.IdentityEliminationPass()(model)
    for graph in model.graphs():
        _give_outputs_their_own_values(graph)
    common.RemoveUnusedNodesPass()(model)
    _sort(model.graph)
    interface = list(
        zip((*model.graph.inputs, *model.graph.outputs), (*inputs, *outputs), strict=True)
    )
    names = (f"t{number}" for number in itertools.count())
    taken = {spec.name for _, spec in interface}
    _rename(model, (name for name in names if name not in taken))
    for value, spec in interface:
        value.name, value.shape = spec.name, ir.Shape(spec.shape)
    opset = model.opset_imports[""]
    model.opset_imports.clear()
    model.opset_imports[""] = opset
    # onnx's default IR version can be newer than runtimes load.
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.producer_name, model.producer_version = "keras-rectifiers", None


def _give_outputs_their_own_values(graph: ir.Graph) -> None:
    """An Identity for each output that repeats one or isn't made in this graph, and no others."""
    sources = [behind_identities(value) for value in graph.outputs]
    for index, source in enumerate(sources):
        declared, maker = graph.outputs[index], source.producer()
        if maker is None or maker.graph is not graph or source in sources[:index]:
            graph.append(identity := ir.node("Identity", [source]))
            source = identity.outputs[0]
        source.type, source.shape = declared.type or source.type, declared.shape
        graph.outputs[index] = source


def _bodies(node: ir.Node) -> list[ir.Graph]:
    attributes = sorted(node.attributes.values(), key=lambda attribute: attribute.name)
    return [a.as_graph() for a in attributes if a.type == ir.AttributeType.GRAPH]


def _reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and whatever its bodies read."""
    inner = [value for body in _bodies(node) for step in body for value in _reads(step)]
    return operands(node) + inner


def _sort(graph: ir.Graph) -> None:
    """Depth first from the outputs. tf2onnx's order depends on a counter that it never resets."""
    for node in graph:
        for body in _bodies(node):
            _sort(body)
    order: dict[ir.Node, None] = {}
    stack = [(value.producer(), False) for value in reversed(graph.outputs)]
    while stack:
        top, ready = stack.pop()
        if top is None or top.graph is not graph or top in order:
            continue
        if ready:
            order[top] = None
        else:
            stack += [(top, True), *((v.producer(), False) for v in reversed(_reads(top)))]
    graph.extend(order)


def _rename(model: ir.Model, names: Iterator[str]) -> None:
    constants = {v: graph for graph in model.graphs() for v in graph.initializers.values()}
    for number, graph in enumerate(model.graphs()):
        graph.initializers.clear()
        graph.name, graph.doc_string = f"graph_{number}", None
        for value in graph.inputs:
            value.name = next(names)
        for value in (*graph.inputs, *graph.outputs):
            if value.shape is not None:
                value.shape = ir.Shape([n if isinstance(n, int) else None for n in value.shape])
    for number, node in enumerate(model.graph.all_nodes()):
        layer = node.metadata_props.get("layer")
        node.name = f"{layer}/{node.op_type}_{number}" if layer else f"{node.op_type}_{number}"
        node.metadata_props.clear()
        for value in operands(node):
            if (owner := constants.pop(value, None)) is not None:
                value.name = next(names)
                value.metadata_props.clear()  # It lists the converter's names.
                owner.register_initializer(value)
        for value in node.outputs:
            value.metadata_props.clear()
            value.name = next(names) if value.name else ""
            if not value.is_graph_output():
                value.type = value.shape = None  # Runtimes infer these again.
