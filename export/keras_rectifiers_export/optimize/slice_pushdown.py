"""Slice pushdown: moving x[:, 0] before the steps that work on each position alone."""

from collections import Counter

import onnx_ir as ir

from ..graph import edit, marks, shapes
from ..graph.builder import END, Builder
from ..graph.passes import Run
from ..graph.values import (
    ELEMENTWISE,
    REDUCTIONS,
    RESHAPES,
    axes_of,
    constant,
    dims,
    operands,
    permutation,
    rank,
)
from .simplify import constant_target

Cut = tuple[int, int, int]  # axis, start, stop
_WORTH_SAVING = {"LayerNormalization", "MatMul"}


def push_down_slices(model: ir.Model, run: Run) -> Counter[str]:
    """Plan backwards which nodes are only read through one slice, then shrink them forwards."""
    wanted: dict[ir.Node, Cut] = {}
    asks: dict[ir.Node, list[Cut | None]] = {}
    for node in reversed(list(model.graph)):
        y = node.outputs[0]
        cuts = {_asked_by(use.node, use.idx, asks) for use in y.uses()}
        if len(node.outputs) == len(cuts) == 1 and not y.is_graph_output() and (cut := cuts.pop()):
            axes = _input_axes(node, cut)
            if axes is not None and dims(y)[cut[0]] != 1:
                wanted[node] = cut
                asks[node] = [None if axis is None else (axis, *cut[1:]) for axis in axes]
    saved = sum(node.op_type in _WORTH_SAVING for node in wanted)
    if not saved:
        return Counter()
    smaller: dict[ir.Value, ir.Value] = {}
    for node in reversed(wanted):
        smaller[node.outputs[0]] = _shrunk(node, wanted[node], asks[node], smaller)
    for old, new in smaller.items():
        for reader in [use.node for use in old.uses() if use.node not in wanted]:
            axis = wanted[old.producer()][0]  # type: ignore[index]
            drops = len(dims(reader.outputs[0])) < len(dims(new))
            edit.replace(
                reader.outputs[0], Builder.before(reader).Squeeze(new, [axis]) if drops else new
            )
    return Counter({"products and norms cut to what is read": saved})


def _asked_by(reader: ir.Node, index: int, asks: dict[ir.Node, list[Cut | None]]) -> Cut | None:
    if reader in asks:
        return asks[reader][index]
    count = rank(reader.inputs[0])
    if index or not count:
        return None
    if (
        reader.op_type == "Gather"
        and (at := constant(reader.inputs[1])) is not None
        and not at.ndim
    ):
        axis = reader.attributes.get_int("axis") or 0
        return axis % count, int(at), int(at) + 1 or END
    cuts = shapes.cuts_of(reader) if reader.op_type == "Slice" else None
    if cuts and len(cuts) == 1 and (cut := cuts[0][1]) and cut.step == 1:
        return cuts[0][0] % count, cut.start, cut.stop
    return None


def _input_axes(node: ir.Node, cut: Cut) -> list[int | None] | None:
    """For each input, the axis to slice or None, if the node can work on the slice alone."""
    if any(x is None or x.shape is None for x in (*node.inputs, *node.outputs)):
        return None
    kind, axis, inputs, out = node.op_type, cut[0], operands(node), dims(node.outputs[0])
    rest: list[int | None] = [None] * (len(inputs) - 1)
    own = (node.attributes.get_int("axis", -1) or 0) % len(out)

    def aligned(values: list[ir.Value]) -> list[int | None] | None:
        places = [axis - len(out) + len(dims(x)) for x in values]
        axes = [
            a if a >= 0 and dims(x)[a] != 1 else None for x, a in zip(values, places, strict=True)
        ]
        # An axis of unknown size may be 1, and broadcast. It still has a first and a last element.
        sizes = {dims(x)[a] for x, a in zip(values, axes, strict=True) if a is not None}
        return axes if len(sizes) == 1 or cut[1:] in ((0, 1), (-1, END)) else None

    if kind in ELEMENTWISE:
        return aligned(inputs)
    if kind == "MatMul" and min(len(dims(x)) for x in inputs) > 1:
        return {len(out) - 2: [len(dims(inputs[0])) - 2, None], len(out) - 1: None}.get(
            axis, aligned(inputs)
        )
    if kind in ("LayerNormalization", "RMSNormalization"):
        return [axis, *rest] if axis < own else None
    if kind in ("Softmax", "LogSoftmax", "Concat"):
        return [axis] * len(inputs) if axis != own else None
    if kind in REDUCTIONS and len(dims(inputs[0])) == len(out):
        reduced = [a % len(out) for a in axes_of(node) or range(len(out))]
        return [axis, *rest] if axis not in reduced else None
    if kind == "Transpose":
        return [permutation(node)[axis]]
    if kind in RESHAPES and dims(inputs[0])[: axis + 1] == out[: axis + 1]:
        target = constant_target(inputs[0], out)
        return [axis, *rest] if target is not None else None
    if kind == "Gather" and not node.attributes.get_int("axis") and axis < len(dims(inputs[1])):
        return [None, axis]
    return None


def _shrunk(
    node: ir.Node, cut: Cut, asks: list[Cut | None], smaller: dict[ir.Value, ir.Value]
) -> ir.Value:
    op, y = Builder.before(node).remaking(node), node.outputs[0]

    def piece(x: ir.Value, ask: Cut | None) -> ir.Value:
        if ask is None or x in smaller:
            return smaller.get(x, x)
        with op.annotating(one_position=ask[1:] in ((0, 1), (-1, END))):
            return op.cut(x, *ask)

    inputs = [piece(x, ask) for x, ask in zip(operands(node), asks, strict=True)]
    if node.op_type in RESHAPES:
        target = constant_target(operands(node)[0], dims(y)) or []
        result = op.Reshape(inputs[0], [0 if a == cut[0] else n for a, n in enumerate(target)])
    else:
        result = op.node(node.op_type, inputs, dict(node.attributes))[0]
    marks.cut(y, result, *cut)
    return result
