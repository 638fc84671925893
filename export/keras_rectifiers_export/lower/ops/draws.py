"""Random numbers, which onnxruntime draws afresh in each run."""

import math
import random

import onnx_ir as ir

from ...capture.record import TfOp
from ...graph import shapes
from ...graph.builder import Builder
from ...graph.values import dims
from ..registry import handles

Value = ir.Value


@handles("RandomStandardNormal RandomUniform")
def _draw(op: Builder, node: TfOp, shape: Value) -> Value:
    dtype = node.attrs["dtype"].name
    if dtype not in ("float32", "float64"):
        raise NotImplementedError(f"it draws in {dtype}")
    like = op.fill(0, dtype, shape)
    y = _uniform(op, like)
    if node.type == "RandomStandardNormal":  # Box and Muller's transform.
        radius = op.Sqrt(op.Mul(op.Log(op.Sub(1.0, y)), -2.0))
        y = op.Mul(radius, op.Sin(op.Mul(_uniform(op, like), 2 * math.pi)))
    shapes.refine(y, dims(like))
    return y


@handles("RandomUniformInt")
def _integers(op: Builder, node: TfOp, shape: Value, low: Value, high: Value) -> Value:
    count = op.Sub(op.cast(high, "float64"), op.cast(low, "float64"))
    with op.annotating(needs_float64=True):  # Or a large range would have gaps.
        like = op.fill(0, "float64", shape)
        steps = op.cast(op.Floor(op.Mul(_uniform(op, like), count)), "int64")
    y = op.cast(op.Add(steps, op.cast(low, "int64")), node.outputs[0].dtype.as_numpy_dtype)
    shapes.refine(y, dims(like))
    return y


@handles("Multinomial")
def _categories(op: Builder, node: TfOp, logits: Value, count: Value) -> Value:
    """The first class at which the running total passes a uniform share of the whole.

    As in TensorFlow, a class whose logit isn't finite is never drawn.
    """
    with op.annotating(needs_float64=True):
        logits = op.cast(logits, "float64")
        logits = op.Where(op.Less(op.Abs(logits), math.inf), logits, -math.inf)
        weights = op.Exp(op.Sub(logits, op.reduce("Max", logits, [1], keep=True)))
        totals = op.CumSum(weights, 1)
        shares = _uniform(op, op.fill(0, "float64", op.size(logits, 0), count))
        drawn = op.Unsqueeze(op.Mul(shares, op.cut(totals, 1, -1)), [2])
        is_before = op.LessOrEqual(op.Unsqueeze(totals, [1]), drawn)
    classes = op.reduce("Sum", op.cast(is_before, "int32"), [2])
    return op.cast(classes, node.outputs[0].dtype.as_numpy_dtype)


def _uniform(op: Builder, like: Value) -> Value:
    """The fractional part of the sum of two draws, one of which has a seed of its own.

    onnxruntime gives nodes without a seed consecutive ones, and its generator is linear, so any
    three of those depend on each other. With seeds alone, every process would draw the same.
    """
    seed = float(random.Random(len(op.graph)).randrange(1, 2**24))
    total = op.Add(op.RandomUniformLike(like), op.RandomUniformLike(like, seed=seed))
    return op.Sub(total, op.Floor(total))
