"""8-bit weights and arithmetic, by onnxruntime's quantizer."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime import quantization

from ..graph.values import made_by, operands

Feed = Mapping[str, np.ndarray]

WITH_WEIGHTS = ("Conv", "Gather", "MatMul")
# With static ranges these stay in 8 bits between the convolutions. An average doesn't, as the
# quantizer would give it the range of the values that it averages.
_MERGES = ("Add", "Concat")
_FOLLOWERS = ("Clip", "MaxPool", "Relu")


def rounded(op_type: str, weights: np.ndarray) -> np.ndarray:
    """The weights as the quantizer will leave them: from −64 to 64 steps, by output channel."""
    axes = {"Conv": tuple(range(1, weights.ndim)), "MatMul": 0, "Gather": None}[op_type]
    step = np.abs(weights).max(axis=axes, keepdims=True) / 64 + 1e-30
    return np.round(weights / step) * step


def candidates(graph: onnx.GraphProto) -> tuple[bool, list[onnx.NodeProto]]:
    """Whether to calibrate ranges, and the nodes to quantize.

    Convolutions are only fast with fixed ranges. A transformer's activations have outliers that
    fixed ranges don't survive, so products find theirs as they run.
    """
    floats = {
        t.name: math.prod(t.dims)
        for t in graph.initializer
        if t.data_type == t.FLOAT and len(t.dims) > 1
    }
    weighted = [
        node
        for node in graph.node
        if node.op_type in WITH_WEIGHTS and node.input[node.op_type != "Gather"] in floats
    ]
    convolutions = [node for node in weighted if node.op_type == "Conv"]
    norms = sum(node.op_type == "LayerNormalization" for node in graph.node)
    if len(convolutions) <= norms:
        return False, [node for node in weighted if node.op_type != "Conv"]
    chosen, reached = [], set[str]()
    names = {node.name for node in weighted if node.op_type != "Gather"}
    for node in graph.node:
        if node.name in names or (node.op_type in _MERGES and not reached.isdisjoint(node.input)):
            chosen.append(node)
        elif node.op_type not in _FOLLOWERS or node.input[0] not in reached:
            continue
        reached.update(node.output)
    return True, chosen


def with_followers(
    graph: onnx.GraphProto, chosen: Collection[onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """`chosen`, and the ReLUs and poolings after them, which add no rounding of their own.

    A sum is left out if it would round the output of a convolution that stays in float32.
    """
    names = {node.name for node in chosen}
    exact = {n.output[0] for n in graph.node if n.op_type == "Conv" and n.name not in names}
    nodes = [n for n in chosen if n.op_type not in _MERGES or exact.isdisjoint(n.input)]
    reached = {y for node in nodes for y in node.output}
    for node in graph.node:
        if node.op_type in _FOLLOWERS and node.input[0] in reached:
            nodes.append(node)
            reached.update(node.output)
    return nodes


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self._feeds: Iterator[Feed] = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantize(
    source: Path,
    target: Path,
    nodes: Collection[onnx.NodeProto],
    calibration: Iterable[Feed] | None,
) -> None:
    options = {
        "op_types_to_quantize": sorted({node.op_type for node in nodes}),
        "nodes_to_quantize": [node.name for node in nodes],
        "use_external_data_format": True,  # The result may still be too large for protobuf.
        "per_channel": True,
        "weight_type": quantization.QuantType.QInt8,
        # Without VNNI, pairs of products are added in 16 bits, which 8-bit weights overflow.
        "reduce_range": True,
    }
    if calibration is None:
        quantization.quantize_dynamic(source, target, **options)
    else:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            source, target, _Reader(calibration), activation_type=unsigned, **options
        )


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
