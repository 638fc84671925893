"""8-bit weights and arithmetic, by onnxruntime's quantizer."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

Feed = Mapping[str, np.ndarray]

# With static ranges these stay in 8 bits between the convolutions.
_BETWEEN = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool", "Relu", "Clip")


def layer_of(node: onnx.NodeProto) -> str:
    return node.name.rpartition("/")[0] or node.name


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
        if node.op_type in ("Conv", "MatMul", "Gather")
        and node.input[node.op_type != "Gather"] in floats
    ]
    convolutions = [node for node in weighted if node.op_type == "Conv"]
    norms = sum(node.op_type == "LayerNormalization" for node in graph.node)
    if len(convolutions) <= norms:
        return False, [node for node in weighted if node.op_type != "Conv"]
    chosen, reached = [], set[str]()
    names = {node.name for node in weighted if node.op_type != "Gather"}
    for node in graph.node:
        if node.name in names or (node.op_type in _BETWEEN and not reached.isdisjoint(node.input)):
            chosen.append(node)
            reached.update(node.output)
    return True, chosen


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
