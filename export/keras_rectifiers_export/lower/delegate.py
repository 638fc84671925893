"""Handing an op that we have no conversion for to tf2onnx.

It sees one op at a time. So its pattern rewrites, which misread several formulas, never match, and
its cost doesn't grow with the graph.
"""

import threading
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import tensorflow as tf
from tf2onnx import tfonnx

from ..capture.record import Op
from ..graph import shapes
from ..graph.builder import Builder, constant_value
from ..graph.values import bodies, constant
from ..progress import quiet_libraries

_NEWEST_OPSET = 18
_lock = threading.Lock()  # tf2onnx keeps its state in globals.


def to_tf2onnx(op: Builder, node: Op, inputs: Sequence[Any]) -> list[ir.Value]:
    if not all(isinstance(x, ir.Value) for x in inputs):
        raise NotImplementedError
    try:
        with _lock, quiet_libraries():
            proto = _convert(node, inputs, min(op.opset, _NEWEST_OPSET))
        if op.opset > _NEWEST_OPSET:
            proto = onnx.version_converter.convert_version(proto, op.opset)
    except Exception as error:  # It fails in many ways, and none of them says more than this.
        raise NotImplementedError from error
    graph = ir.from_proto(proto).graph
    for inner in (graph, *graph.subgraphs()):
        inner.meta["opset"] = op.opset
        for value in list(inner.initializers.values()):
            value.replace_all_uses_with(constant_value(constant(value)))
        inner.initializers.clear()
    for value in graph.inputs:
        value.replace_all_uses_with(inputs[int(str(value.name)[1:-2])])
    results, nodes = list(graph.outputs), list(graph)
    for step in graph.all_nodes():
        if step.domain:
            raise NotImplementedError
        step.meta.update(op.tags)
        for y in step.outputs:  # Its symbols are only unique within one conversion.
            y.shape = None
    graph.outputs.clear()
    graph.remove(nodes)
    op.graph.extend(nodes)
    for step in nodes:
        if not bodies(step):
            shapes.infer(step, op.opset)
    pairs = zip(results, node.outputs, strict=True)
    for y, tensor in pairs:
        y.dtype = y.dtype or ir.DataType.from_numpy(tensor.dtype.as_numpy_dtype())
    return [op.cast(y, t.dtype.as_numpy_dtype) for y, t in zip(results, node.outputs, strict=True)]


def _convert(node: Op, inputs: Sequence[ir.Value], opset: int) -> onnx.ModelProto:
    with tf.Graph().as_default() as graph:
        tensors = [
            tf.compat.v1.placeholder(x.dtype, x.shape, f"x{index}")
            if (array := constant(value)) is None
            else tf.constant(array, x.dtype)
            for index, (x, value) in enumerate(zip(node.inputs, inputs, strict=True))
        ]
        attrs = {key: value for key, value in node.node.attr.items() if key[0] != "_"}
        made = graph.create_op(node.type, tensors, name="op", attrs=attrs)
        outputs = [tf.identity(y).name for y in made.outputs]
    names = [x.name for x in tensors if x.op.type == "Placeholder"]
    converted = tfonnx.process_tf_graph(graph, opset=opset, input_names=names, output_names=outputs)
    if not all(
        step.is_graph_input() or step.is_const() or onnx.defs.has(step.type)
        for step in converted.get_nodes()
    ):
        raise NotImplementedError
    return converted.make_model("")
