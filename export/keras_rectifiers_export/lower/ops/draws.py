"""Random numbers, which onnxruntime draws afresh in each run."""

import math
import random

import onnx_ir as ir

from ...capture.record import TfOp
from ...graph import shapes
from ...graph.builder import Builder
from ...graph.values import dims
from ..registry import handles


@handles("RandomStandardNormal RandomUniform")
def _draw(op: Builder, node: TfOp, shape: ir.Value) -> ir.Value:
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


def _uniform(op: Builder, like: ir.Value) -> ir.Value:
    """The fractional part of the sum of two draws, one of which has a seed of its own.

    onnxruntime gives nodes without a seed consecutive ones, and its generator is linear, so any
    three of those depend on each other. With seeds alone, every process would draw the same.
    """
    seed = float(random.Random(len(op.graph)).randrange(1, 2**24))
    total = op.Add(op.RandomUniformLike(like), op.RandomUniformLike(like, seed=seed))
    return op.Sub(total, op.Floor(total))
