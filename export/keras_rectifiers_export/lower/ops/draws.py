"""Random numbers, which onnxruntime draws afresh in each run."""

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
    y = op.RandomUniformLike(like) if node.type == "RandomUniform" else op.RandomNormalLike(like)
    shapes.refine(y, dims(like))
    return y
