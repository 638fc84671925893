"""From a traced TensorFlow graph to a plain ONNX model, by tf2onnx."""

from typing import Any

import onnx
import onnx_ir as ir
import tensorflow as tf
from tf2onnx import optimizer, tfonnx

from ..errors import ExportError, gist
from ..trace import Trace
from . import graph_def, handlers

NEWEST_TF2ONNX_OPSET = 18

# Transposes and constants are left to the rewrite stage, which sees the weights.
_OPTIMIZERS = {
    "fold_constants": optimizer.ConstFoldOptimizer,
    "loop": optimizer.LoopOptimizer,
    "reshape": optimizer.ReshapeOptimizer,
    "identity": optimizer.IdentityOptimizer,
    "einsum": optimizer.EinsumOptimizer,
}


def convert(traced: Trace, opset: int) -> ir.Model:
    """The model at `opset`, with its weights. Each node is named after its Keras layer."""
    try:
        definition, inputs, outputs = graph_def.prepare(traced)
        proto = _run_tf2onnx(definition, inputs, outputs, traced, min(opset, NEWEST_TF2ONNX_OPSET))
        if opset > NEWEST_TF2ONNX_OPSET:
            proto = onnx.version_converter.convert_version(proto, opset)
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(
            f"tf2onnx can't convert the model: {gist(error)} to_saved_model may still work."
        ) from error
    model = ir.from_proto(proto)
    _attach_weights(model.graph, inputs, traced)
    for node in model.graph.all_nodes():
        node.metadata_props["layer"] = traced.layer_of(node.name or "") or ""
    return model


def _run_tf2onnx(
    definition: Any, inputs: list[str], outputs: list[str], traced: Trace, opset: int
) -> onnx.ModelProto:
    with tf.Graph().as_default() as tf_graph:
        tf.import_graph_def(definition, name="")
        graph = tfonnx.process_tf_graph(
            tf_graph,
            continue_on_error=True,  # So that the nodes it gave up on can be named.
            opset=opset,
            custom_op_handlers=handlers.HANDLERS,
            input_names=inputs,
            output_names=outputs,
        )
    _refuse_unconverted(graph, traced)
    handlers.set_missing_groups(graph)
    graph = optimizer.optimize_graph(graph, catch_errors=False, optimizers=_OPTIMIZERS)
    return graph.make_model("")


def _attach_weights(graph: ir.Graph, names: list[str], traced: Trace) -> None:
    by_name = {value.name: value for value in graph.inputs}
    count = len(names) - len(traced.weights)
    graph.inputs.clear()
    graph.inputs.extend(by_name[name] for name in names[:count])
    for name, weight in zip(names[count:], traced.weights, strict=True):
        if name in by_name:
            by_name[name].const_value = ir.tensor(weight, name=name)
            graph.register_initializer(by_name[name])


def _refuse_unconverted(graph: Any, traced: Trace, outer: str = "") -> None:
    for node in graph.get_nodes():
        name = f"{outer}/{node.name}"
        bodies = node.get_body_graphs() or {}
        if not (bodies or node.need_skip() or node.is_const() or node.is_graph_input()):
            raise ExportError(
                f"tf2onnx can't convert the TensorFlow op {node.type} in {traced.place_of(name)}. "
                "Write that step with other ops, move it out of the model, or use to_saved_model."
            )
        for body in bodies.values():
            _refuse_unconverted(body, traced, name)
