"""Zero padding before a convolution or a pooling."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from ..graph import edit
from ..graph.builder import Builder
from ..graph.values import constant, live_nodes, made_by, numpy_type, operands, permutation, scalar


def fold_padding(model: ir.Model) -> Counter[str]:
    done: Counter[str] = Counter()
    for node in live_nodes(model, "Conv", "MaxPool", "AveragePool"):
        _pad_after_transposing(node)
        cast = made_by(node.inputs[0], "Cast")
        pad = made_by((cast or node).inputs[0], "Pad")
        if pad is None or (widths := constant(pad.inputs[1])) is None:
            continue
        x = operands(pad)[0]
        if len(pad.inputs) > 2 and scalar(pad.inputs[2]) != 0:
            continue
        sides = widths.reshape(2, -1)
        spatial = sides[:, 2:].ravel()
        total = spatial + (node.attributes.get_ints("pads") or 0)
        fits = not sides[:, :2].any() and spatial.min() >= 0 and "auto_pad" not in node.attributes
        if node.op_type != "Conv":
            # A pooling ignores its own padding. After a ReLU, so does a maximum ignore zeros.
            window = np.tile(node.attributes.get_ints("kernel_shape") or [], 2)
            fits &= (
                node.op_type == "MaxPool" and bool(made_by(x, "Relu")) and (total < window).all()
            )
        if fits and not cast:
            node.attributes.add(ir.AttrInt64s("pads", total.tolist()))
            edit.set_input(node, 0, x)
            done["paddings folded"] += 1
        else:  # onnxruntime 1.23 would fold it regardless. It leaves a padding of −0 alone.
            op, padded = Builder.before(cast or pad), operands(node)[0]
            zero = op.value(-0.0, numpy_type(padded))
            edit.replace(padded, op.Pad(op.cast(x, padded.dtype), widths, zero))
    return done


def _pad_after_transposing(node: ir.Node) -> None:
    """A model's input is padded while its channels are still last."""
    transpose = made_by(node.inputs[0], "Transpose")
    if transpose and (pad := made_by(transpose.inputs[0], "Pad")):
        op, perm = Builder.before(transpose), permutation(transpose)
        widths = op.Gather(pad.inputs[1], perm + [axis + len(perm) for axis in perm])
        moved = op.Pad(op.transpose(operands(pad)[0], perm), widths, *pad.inputs[2:])
        edit.replace(transpose.outputs[0], moved)
