"""What keeps a tensor in the blocked layout that onnxruntime's CPU convolutions use."""

import onnx_ir as ir

from .graphs import made_by, operands, rank

_BLOCKED = (
    "Add AveragePool BatchNormalization Conv Gelu HardSigmoid HardSwish LeakyRelu MaxPool Mul Relu "
    "Sigmoid Tanh"
).split()


def follows_convolution(value: ir.Value, depth: int = 6) -> bool:
    """Whether `value` comes from a 2-D convolution through ops that keep the blocked layout."""
    node = made_by(value, *_BLOCKED) if depth else None
    if node is None:
        return False
    if node.op_type == "Conv":
        return rank(node.inputs[1]) == 4
    return any(follows_convolution(source, depth - 1) for source in operands(node))
