"""Clearing away what the converter leaves between the ops that matter."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

from .graphs import ELEMENTWISE, Builder, constant, live_nodes, made_by, operands, prune

_GROWING = {"ConstantOfShape", "Expand", "Tile", "Range"}


def infer_shapes(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def fold_constants(model: ir.Model) -> None:
    """Compute whatever depends only on weights, such as BatchNormalization's scale and shift."""
    for node in live_nodes(model):
        _drop_broadcasts(node)
    optimizer.fold_constants(
        model,
        output_size_limit=2**31,
        should_fold=lambda node: None if node.op_type in _GROWING else True,
    )
    common.IdentityEliminationPass()(model)
    infer_shapes(model)


def _drop_broadcasts(node: ir.Node) -> None:
    """where(x > 0, x, zeros_like(x)) needs only a scalar 0."""
    if node.op_type not in ELEMENTWISE:
        return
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
