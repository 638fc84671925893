"""Batch normalization, cross-entropy and fake quantization, each of which TensorFlow fuses."""

import numpy as np
import onnx_ir as ir

from ...capture.record import TfOp
from ...graph.builder import Builder
from ...graph.values import dims, numpy_type
from ..registry import Unavailable, handles
from .reductions import mean

Value = ir.Value


@handles("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _batch_norm(op: Builder, node: TfOp, x: Value, *weights: Value) -> list[Value | Unavailable]:
    """Keras 2's LayerNormalization is this op too, in training mode."""
    rank, dtype = len(dims(x)), x.dtype
    axis = 1 if node.attrs["data_format"].startswith("NC") else rank - 1
    x = op.cast(x, weights[0].dtype)
    scale, offset, centre, variance = (
        op.Unsqueeze(weight, list(range(1, rank - axis))) if axis < rank - 1 else weight
        for weight in weights
    )
    if node.attrs["is_training"]:
        others = [other for other in range(rank) if other != axis]
        x = op.Sub(x, mean(op, x, others, keep=True))
        variance, centre = mean(op, op.Mul(x, x), others, keep=True), op.value(0, numpy_type(x))
    gain = op.Div(scale, op.Sqrt(op.Add(variance, node.attrs["epsilon"])))
    y = op.cast(op.Add(op.Mul(op.Sub(x, centre), gain), offset), dtype)
    return [y, *[Unavailable("its running statistics are used")] * (len(node.outputs) - 1)]


@handles("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(op: Builder, node: TfOp, logits: Value, labels: Value) -> list[Value]:
    logs = op.LogSoftmax(logits, axis=-1)
    if node.type.startswith("Sparse"):
        classes = op.Unsqueeze(op.cast(labels, "int64"), [1])
        loss = op.Squeeze(op.GatherElements(logs, classes, axis=1), [1])
        labels = op.cast(op.Equal(classes, op.count(op.size(logits, 1))), logits.dtype)
    else:
        loss = op.reduce("Sum", op.Mul(labels, logs), [1])
    return [op.Neg(loss), op.Sub(op.Exp(logs), labels)]


@handles("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def _fake_quantize(op: Builder, node: TfOp, x: Value, *limits: Value) -> Value:
    """The range is moved so that 0 is one of its steps. Halves round up."""
    low, high = limits or (op.value(np.float32(node.attrs[key])) for key in ("min", "max"))
    first, last = float(node.attrs["narrow_range"]), float(2 ** node.attrs["num_bits"] - 1)
    step = op.Div(op.Sub(high, low), last - first)
    per_unit = op.Div(last - first, op.Sub(high, low))
    zero = op.Floor(op.Add(op.Clip(op.Sub(first, op.Div(low, step)), first, last), 0.5))
    bottom, top = (op.Mul(op.Sub(end, zero), step) for end in (first, last))
    shifted = op.Sub(op.Max(op.Min(x, top), bottom), bottom)
    rest = op.Floor(op.Add(op.Mul(op.Neg(bottom), per_unit), 0.5))
    y = op.Mul(op.Floor(op.Add(op.Sub(op.Mul(shifted, per_unit), rest), 0.5)), step)
    is_unset = op.And(op.Equal(low, 0), op.Equal(high, 0))
    return op.Where(is_unset, 0, y)
