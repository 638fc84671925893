"""Putting a traced graph into the form that tf2onnx converts correctly."""

from typing import Any

import tensorflow as tf
from tf2onnx import tf_loader

from ..errors import ExportError
from ..trace import Trace

# tf2onnx takes max(x, a·x) for LeakyRelu and x·(x > a) for ThresholdedRelu, and fails if a is a
# vector. With a fixed batch it makes Dense a Gemm, which would need folding rules of its own.
_MISREAD = {("Mul", "Maximum"), ("Greater", "Cast")}
_MISREAD |= {("MatMul", reader) for reader in ("AddV2", "BiasAdd", "Mul")}


def prepare(traced: Trace) -> tuple[Any, list[str], list[str]]:
    """The GraphDef, and the names of its input and output tensors."""
    function = traced.function
    if function.variables:  # Plain tf.Variables, which Keras doesn't know of.
        function = tf_loader.convert_variables_to_constants_v2(function, lower_control_flow=False)
    definition = function.graph.as_graph_def(add_shapes=True)
    captures = {inner.op.name: (outer, inner) for outer, inner in function.graph.captures}
    inputs = [tensor.name for tensor in function.inputs if tensor.op.name not in captures]
    outputs = [tensor.name for tensor in function.outputs]
    for node in definition.node:
        if node.name in captures:
            _make_constant(node, *captures[node.name], traced)
    _allow_inlining(definition)
    _sign_without_bitcast(definition)
    with tf.Graph().as_default():
        definition = tf_loader.tf_optimize(inputs, outputs, definition)
    _hide_from_pattern_rewriters(definition)
    return definition, inputs, outputs


def _make_constant(node: Any, value: Any, placeholder: Any, traced: Trace) -> None:
    """tf2onnx would turn a captured tensor, such as Normalization's mean, into an input."""
    if value.dtype == tf.resource:
        raise ExportError(
            f"A lookup table in {traced.place_of(placeholder.consumers()[0].name)} has no ONNX "
            "form. Do the lookup before the model, or use to_saved_model."
        )
    node.op = "Const"
    node.attr.clear()
    node.attr["dtype"].type = value.dtype.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy()))


def _allow_inlining(definition: Any) -> None:
    """Keras wraps grouped convolutions in an XLA function, which would stay an opaque call.

    Loops have to stay whole: tf2onnx can't read the Switch and Merge nodes they would become.
    """
    functions = definition.library.function
    for holder in (*definition.node, *functions, *(n for f in functions for n in f.node_def)):
        for attribute in ("_XlaMustCompile", "_noinline", "_lower_using_switch_merge"):
            holder.attr.pop(attribute, None)


def _sign_without_bitcast(definition: Any) -> None:
    """Keras's argmax and argmin read a float's sign bit, through a Bitcast that tf2onnx lacks."""
    nodes: Any = {node.name: node for node in definition.node}
    for less in [node for node in definition.node if node.op == "Less"]:
        mask = nodes.get(less.input[0])
        cast = nodes.get(mask.input[0]) if mask and mask.op == "BitwiseAnd" else None
        if not cast or cast.op != "Bitcast" or cast.attr["T"].type != tf.float32.as_datatype_enum:
            continue
        constants = [nodes.get(node.input[1]) for node in (mask, less)]
        values = [c and c.op == "Const" and list(c.attr["value"].tensor.int_val) for c in constants]
        if values == [[tf.int32.min], [0]]:
            # x + 1/x is negative exactly when the bit is set, for −0 too.
            x = cast.input[0]
            steps = [("Reciprocal", [x]), ("AddV2", [x, f"{less.name}/0"]), ("ZerosLike", [x])]
            for number, (op, inputs) in enumerate(steps):
                step = definition.node.add(name=f"{less.name}/{number}", op=op, input=inputs)
                step.attr["T"].CopyFrom(cast.attr["T"])
            less.input[:] = [f"{less.name}/1", f"{less.name}/2"]
            less.attr["T"].CopyFrom(cast.attr["T"])


def _hide_from_pattern_rewriters(definition: Any) -> None:
    """Put an Identity on the edges in `_MISREAD`, which keeps tf2onnx's patterns from matching."""
    kinds = {node.name: node.op for node in definition.node}
    for node in list(definition.node):
        for index, name in enumerate(node.input):
            if (kinds.get(name), node.op) in _MISREAD:
                identity = definition.node.add(name=f"{node.name}/in{index}", op="Identity")
                identity.input.append(name)
                identity.attr["T"].type = node.attr["SrcT" if node.op == "Cast" else "T"].type
                node.input[index] = identity.name
