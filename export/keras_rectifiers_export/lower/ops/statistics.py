"""Batch normalization, cross-entropy and fake quantization, each of which TensorFlow fuses."""

import numpy as np
import onnx_ir as ir

from ...capture.record import TfOp
from ...graph.builder import Builder
from ...graph.values import dims, ints, numpy_type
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


@handles("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def _quantize_and_back(
    op: Builder, node: TfOp, x: Value, low: Value, high: Value, *more: Value
) -> Value:
    """0 is a step, and the end of the range that needs the larger steps sets their size."""
    bits = ints(more[0])[0] if more else node.attrs["num_bits"]
    first, last = 0, 2**bits - 1
    if node.attrs["signed_input"]:
        first, last = node.attrs["narrow_range"] - 2 ** (bits - 1), 2 ** (bits - 1) - 1
    axis, count = node.attrs["axis"], len(dims(x))
    if not node.attrs["range_given"]:
        others = [a for a in range(count) if a != axis]
        low, high = (op.reduce(end, x, others, True) if others else x for end in ("Min", "Max"))
    elif axis != -1:
        low, high = (op.reshape(end, -1, *[1] * (count - 1 - axis)) for end in (low, high))
    largest = float(np.finfo(numpy_type(x)).max)
    by_low = op.Where(op.Greater(op.Mul(low, first), 0), op.Div(first, low), largest)
    by_high = op.Where(op.Greater(op.Mul(high, last), 0), op.Div(last, high), largest)
    low_decides = op.Less(by_low, by_high)
    step = op.Where(low_decides, op.Div(low, first or 1), op.Div(high, last))
    if node.attrs["range_given"]:
        bottom = op.Where(low_decides, low, op.Mul(step, first))
        x = op.Max(op.Min(x, op.Where(low_decides, op.Mul(step, last), high)), bottom)
    steps = op.Mul(x, op.Min(by_low, by_high))
    is_half_up = node.attrs.get("round_mode") == "HALF_UP"
    return op.Mul(op.Floor(op.Add(steps, 0.5)) if is_half_up else op.Round(steps), step)
