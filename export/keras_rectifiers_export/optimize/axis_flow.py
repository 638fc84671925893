"""Which ops treat each position along an axis alone, so that they can work on only some."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from ..graph import shapes
from ..graph.builder import Builder
from ..graph.values import ELEMENTWISE, REDUCTIONS, axes_of, dims, operands, permutation
from .simplify import constant_target

Axes = list[int | None]


def input_axes(node: ir.Node, axis: int) -> Axes | None:
    """For each input, the axis that becomes this one of the output, or None if it has none.

    The whole is None if the node mixes the positions along the axis, or might.
    """
    if any(x is None or x.shape is None for x in (*node.inputs, *node.outputs)):
        return None
    kind, inputs, out = node.op_type, operands(node), dims(node.outputs[0])
    if not inputs or node.domain:
        return None
    first, rest = dims(inputs[0]), [None] * (len(inputs) - 1)
    own = (node.attributes.get_int("axis", 0 if kind in ("Gather", "Split") else -1) or 0) % len(
        out
    )
    aligned: Axes = [
        place if (place := axis - len(out) + len(dims(x))) >= 0 and dims(x)[place] != 1 else None
        for x in inputs
    ]
    if kind in ELEMENTWISE:
        return aligned
    if kind == "MatMul" and min(len(dims(x)) for x in inputs) > 1:
        if axis >= len(out) - 2:
            return (
                [len(first) - 2, None] if axis == len(out) - 2 else [None, len(dims(inputs[1])) - 1]
            )
        return aligned
    if kind in ("LayerNormalization", "RMSNormalization"):
        return [axis, *rest] if axis < own else None
    if kind in ("Softmax", "LogSoftmax", "Concat"):
        return [axis] * len(inputs) if axis != own else None
    if kind == "Split":
        return [axis, *rest] if axis != own else None
    if kind == "Slice" and (cuts := shapes.cuts_of(node)):
        return [axis, *rest] if all(a % len(out) != axis for a, _ in cuts) else None
    if kind in REDUCTIONS:
        reduced = {a % len(first) for a in axes_of(node) or range(len(first))}
        if len(first) == len(out):
            return [axis, *rest] if axis not in reduced else None
        return [[a for a in range(len(first)) if a not in reduced][axis], *rest]
    if kind == "Transpose":
        return [permutation(node)[axis]]
    if kind == "Unsqueeze" and (new := axes_of(node)):
        old = [a for a in range(len(out)) if a not in {n % len(out) for n in new}]
        return [old.index(axis), *rest] if axis in old else None
    if kind in ("Reshape", "Squeeze") and first[: axis + 1] == out[: axis + 1]:
        return [axis, *rest] if constant_target(inputs[0], out) is not None else None
    if kind in ("Expand", "Tile") and len(first) == len(out):
        times = shapes.contents(inputs[1]) or ()
        return [axis, None] if len(times) == len(out) and times[axis] == 1 else None
    if kind == "Gather":
        along = (node.attributes.get_int("axis") or 0) % len(first)
        if axis < along:
            return [axis, None]
        return [None, axis] if not along and axis < len(dims(inputs[1])) else None
    return None


def remade(
    op: Builder, node: ir.Node, inputs: Sequence[ir.Value], axes: Collection[int]
) -> list[ir.Value]:
    """The node's outputs for inputs that have other sizes along these axes of the output."""
    if node.op_type in ("Reshape", "Squeeze"):
        target = constant_target(operands(node)[0], dims(node.outputs[0])) or []
        return [op.Reshape(inputs[0], [0 if a in axes else n for a, n in enumerate(target)])]
    return op.node(node.op_type, inputs, dict(node.attributes), len(node.outputs))
