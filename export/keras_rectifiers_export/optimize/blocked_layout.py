"""What comes before an activation, which decides which of its forms is the fastest."""

import onnx_ir as ir

from ..graph.values import constant, made_by, operands, rank, variables

# The ops that keep the blocked layout of onnxruntime's CPU convolutions.
_BLOCKED = ["Conv", "BatchNormalization", "AveragePool", "MaxPool", "Add", "Mul"]
_BLOCKED += ["Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"]


def follows_convolution(value: ir.Value, depth: int = 6) -> bool:
    """Whether `value` comes from a 2-D convolution through ops that keep the blocked layout."""
    node = made_by(value, *_BLOCKED) if depth else None
    if node is None:
        return False
    if node.op_type == "Conv":
        return rank(node.inputs[1]) == 4
    return any(follows_convolution(source, depth - 1) for source in operands(node))


def takes_a_scale(value: ir.Value) -> bool:
    """Whether `value` is a Conv or MatMul, scaled and shifted, so that one more factor folds."""
    while node := made_by(value, "Add", "Mul"):
        if len(sources := variables(node)) != 1:
            return False
        value = sources[0]
    node = made_by(value, "Conv", "MatMul")
    return node is not None and constant(node.inputs[1]) is not None
