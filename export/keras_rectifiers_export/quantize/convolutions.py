"""Convolutions in 8 bits, by onnxruntime's quantizer. They are only fast with fixed ranges."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization

from .. import progress
from ..errors import ExportError, gist
from ..graph.values import constant, made_by, operands
from .calibration import Feed
from .products import LAST_QUANTIZING_OPSET, WEIGHT_STEPS

# These stay in 8 bits between the convolutions. An average doesn't, as the quantizer would give
# it the range of the values that it averages.
_MERGES = ("Add", "Concat")
_FOLLOWERS = ("Clip", "MaxPool", "Relu")


def rounded(conv: ir.Node) -> np.ndarray:
    """Its kernel as the quantizer will leave it."""
    weights = np.asarray(constant(conv.inputs[1]))
    largest = np.abs(weights).max(axis=tuple(range(1, weights.ndim)), keepdims=True)
    step = largest / WEIGHT_STEPS + 1e-30
    return np.round(weights / step) * step


def bias_shift(conv: ir.Node, mean: np.ndarray) -> np.ndarray:
    """What rounding the kernel adds to each filter's output, for an input with that mean."""
    error = rounded(conv) - np.asarray(constant(conv.inputs[1]))
    groups = mean.reshape(-1, error.shape[1])
    per_filter = np.repeat(groups, len(error) // len(groups), axis=0)
    return (error.reshape(*per_filter.shape, -1).sum(axis=2) * per_filter).sum(axis=1)


def candidates(graph: ir.Graph) -> list[ir.Node]:
    """The convolutions, and the ops that merge their outputs.

    A transformer has none, since its activations have outliers that fixed ranges don't survive.
    """
    convolutions = {n for n in graph if n.op_type == "Conv" and operands(n)[1].is_initializer()}
    if len(convolutions) <= sum(node.op_type == "LayerNormalization" for node in graph):
        return []
    chosen, reached = [], set[ir.Value]()
    for node in graph:
        if node in convolutions or (node.op_type in _MERGES and reached & set(node.inputs)):
            chosen.append(node)
        elif node.op_type not in _FOLLOWERS or node.inputs[0] not in reached:
            continue
        reached.update(node.outputs)
    return chosen


def with_followers(graph: ir.Graph, names: Collection[str]) -> list[ir.Node]:
    """The candidates in `names`, and the ReLUs and poolings after them, which add no rounding.

    A sum is left out if it would round the output of a convolution that stays in float32.
    """
    exact = {n.outputs[0] for n in graph if n.op_type == "Conv" and n.name not in names}
    chosen = (node for node in candidates(graph) if node.name in names)
    nodes = [n for n in chosen if n.op_type not in _MERGES or exact.isdisjoint(n.inputs)]
    reached = {y for node in nodes for y in node.outputs}
    for node in graph:
        if node.op_type in _FOLLOWERS and node.inputs[0] in reached:
            nodes.append(node)
            reached.update(node.outputs)
    return nodes


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds, self._done = feeds, 0

    def get_next(self) -> Feed | None:
        if self._done == len(self._feeds):
            return None
        self._done += 1
        progress.advance(f"finding ranges, batch {self._done} of {len(self._feeds)}")
        return self._feeds[self._done - 1]


def quantize(
    model: ir.Model, nodes: Collection[ir.Node], feeds: Sequence[Feed], folder: Path
) -> ir.Model:
    if model.opset_imports[""] > LAST_QUANTIZING_OPSET:
        raise ExportError(
            f"onnxruntime runs 8-bit convolutions up to opset {LAST_QUANTIZING_OPSET}. Choose a "
            "lower opset."
        )
    source, draft = folder / "corrected.onnx", folder / "quantized.onnx"
    ir.save(model, source)
    draft.with_name(f"{draft.name}.data").unlink(missing_ok=True)  # It would be appended to.
    try:
        with progress.quiet_libraries():
            quantization.quantize_static(
                source,
                draft,
                _Reader(feeds),
                op_types_to_quantize=sorted({node.op_type for node in nodes}),
                nodes_to_quantize=[node.name for node in nodes],
                use_external_data_format=True,  # The result may still be too large for protobuf.
                per_channel=True,
                reduce_range=True,  # To WEIGHT_STEPS.
                weight_type=quantization.QuantType.QInt8,
                activation_type=quantization.QuantType.QUInt8,
            )
    except Exception as error:
        raise ExportError(
            f'onnxruntime can\'t quantize the model: {gist(error)} Leave out dtype="int8".'
        ) from error
    names = {x.name for x in _values_in(model.graph)}
    model = ir.external_data.load_to_model(ir.load(draft))
    _drop_the_quantizers_text(model.graph, names)
    used = {node.domain for node in model.graph.all_nodes()}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    return model


def _values_in(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.initializers.values(), *(y for node in graph for y in node.outputs)]


def _drop_the_quantizers_text(graph: ir.Graph, own_names: Collection[str | None]) -> None:
    """Its long names, and the shapes that it notes, would outweigh a small model's weights."""
    for node in graph:
        if node.op_type in ("DequantizeLinear", "QuantizeLinear"):
            node.name = None
    for number, value in enumerate(_values_in(graph)):
        if value.name and value.name not in own_names:
            value.name = f"^{number}"
        if not value.is_graph_output() and not value.is_initializer():
            value.type = value.shape = None


def shield_float_layers(model: ir.Model) -> None:
    """onnxruntime quantizes a float32 layer between quantized ones as it loads, and coarsely.

    It doesn't look past a Sum of one term.
    """
    for node in list(model.graph):
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            x, weights = operands(node)[:2]
            if made_by(x, "DequantizeLinear") and weights.is_initializer():
                shield = ir.node("Sum", [x], name=f"{node.name}/shield")
                shield.outputs[0].name = shield.name
                model.graph.insert_before(node, shield)
                node.replace_input_with(0, shield.outputs[0])
