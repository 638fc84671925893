"""Clearing away what the converter leaves between the ops that matter."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

from .graphs import (
    ELEMENTWISE,
    Builder,
    behind_identities,
    constant,
    live_nodes,
    made_by,
    operands,
    prune,
)

_GROWING = {"ConstantOfShape", "Expand", "Tile", "Range"}


def infer_shapes(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def fold_constants(model: ir.Model) -> None:
    """Compute whatever depends only on weights, such as BatchNormalization's scale and shift."""
    for node in live_nodes(model):
        if node.op_type == "Loop":
            _hoist_invariants(node)
        elif node.op_type in ELEMENTWISE:
            _drop_broadcasts(node)
    optimizer.fold_constants(
        model,
        output_size_limit=2**31,
        should_fold=lambda node: None if node.op_type in _GROWING else True,
    )
    common.IdentityEliminationPass()(model)
    infer_shapes(model)


def _hoist_invariants(loop: ir.Node) -> None:
    """tf2onnx carries weights round a loop as state, which hides that they are constants."""
    body = loop.attributes["body"].as_graph()
    inputs, outputs = list(loop.inputs), list(loop.outputs)
    # State number i is input i + 2 of both, output i + 1 of the body and output i of the loop.
    for index in reversed(range(len(inputs) - 2)):
        outer, inner = inputs[index + 2], body.inputs[index + 2]
        if outer is None or behind_identities(body.outputs[index + 1]) is not inner:
            continue
        if outputs[index].uses() or outputs[index].is_graph_output():
            continue
        if inner in (*body.outputs[: index + 1], *body.outputs[index + 2 :]):
            continue
        prune(body.outputs.pop(index + 1))
        inner.replace_all_uses_with(outer)
        del body.inputs[index + 2], inputs[index + 2], outputs[index]
    if len(inputs) < len(loop.inputs):
        assert loop.graph is not None
        new = ir.node("Loop", inputs, {"body": body}, num_outputs=len(outputs), name=loop.name)
        new.metadata_props.update(loop.metadata_props)
        ir.convenience.replace_nodes_and_values(
            loop.graph, loop, [loop], [new], outputs, new.outputs
        )


def _drop_broadcasts(node: ir.Node) -> None:
    """where(x > 0, x, zeros_like(x)) needs only a scalar 0."""
    for index, value in enumerate(operands(node)):
        fill = made_by(value, "Expand", "ConstantOfShape")
        if fill is None:
            continue
        if fill.op_type == "Expand":
            scalar = constant(fill.inputs[0])
        else:
            tensor = fill.attributes.get_tensor("value")
            scalar = None if tensor is None else tensor.numpy()
        shape = fill.inputs[-1]
        while cast := made_by(shape, "Cast"):
            shape = cast.inputs[0]
        measure = made_by(shape, "Shape")
        if scalar is None or scalar.size != 1 or measure is None or measure.attributes:
            continue
        others = [other for other in operands(node) if other is not value]
        if any(_at_least_as_large(other, operands(measure)[0]) for other in others):
            node.replace_input_with(index, Builder(node).value(scalar.reshape(())))
            prune(value)


def _at_least_as_large(value: ir.Value, source: ir.Value, depth: int = 4) -> bool:
    node = made_by(value, *ELEMENTWISE) if depth else None
    inputs = operands(node) if node else []
    return value is source or any(_at_least_as_large(x, source, depth - 1) for x in inputs)
