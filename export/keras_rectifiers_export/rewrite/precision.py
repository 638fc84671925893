"""Changing the floating-point type that a graph computes in."""

import onnx_ir as ir
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from .graphs import constant

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT


def narrow_to_float32(model: ir.Model) -> None:
    """Every float64 becomes float32, the inputs and outputs too."""
    for graph in model.graphs():
        produced = [value for node in graph for value in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *produced):
            if value.const_value is not None:
                value.const_value = _narrowed(value.const_value)
            if value.dtype == _DOUBLE:
                value.dtype = _FLOAT
        for node in graph:
            if node.op_type == "Cast" and node.attributes.get_int("to") == _DOUBLE:
                node.attributes.add(ir.AttrInt64("to", _FLOAT))
            if (tensor := node.attributes.get_tensor("value")) is not None:
                node.attributes.add(ir.AttrTensor("value", _narrowed(tensor)))


def _narrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype != _DOUBLE:
        return tensor
    return ir.tensor(tensor.numpy().astype("float32"), name=tensor.name)


def to_float16(model: ir.Model) -> ir.Model:
    """Weights and arithmetic in float16, between float32 inputs and outputs."""
    for node in (node for node in model.graph.all_nodes() if node.op_type == "Resize"):
        for index, array in enumerate(map(constant, node.inputs)):
            # An empty `scales` means none, until the conversion hides it behind a Cast.
            if array is not None and not array.size:
                node.replace_input_with(index, None)
    stay = [*DEFAULT_OP_BLOCK_LIST, "Celu"]  # Ops that ONNX defines for float32 only.
    proto = convert_float_to_float16(ir.to_proto(model), keep_io_types=True, op_block_list=stay)
    return ir.from_proto(proto)
