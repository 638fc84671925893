"""A float32 model in which any one layer can be made to round as it would in 8 bits."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .quantizer import WITH_WEIGHTS, rounded


class Switchboard:
    """Changes `model` in place. Each layer's rounding is multiplied by an input that is 0 or 1."""

    def __init__(
        self, model: onnx.ModelProto, layer_of: Mapping[str, str], is_static: bool, folder: Path
    ) -> None:
        graph, self._folder = model.graph, folder
        stored = {tensor.name: tensor for tensor in graph.initializer}
        self._weights: dict[str, dict[str, tuple[str, onnx.TensorProto]]] = defaultdict(dict)
        self.layers = list(
            dict.fromkeys(layer_of[node.name] for node in graph.node if node.name in layer_of)
        )
        # The quantizer merges a ReLU into the range of the op before it.
        rectified = {node.input[0] for node in graph.node if node.op_type in ("Clip", "Relu")}
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            copy, after = onnx.NodeProto.FromString(node.SerializeToString()), []
            if node.name in layer_of:
                switch = _switch(layer_of[node.name])
                if node.op_type in WITH_WEIGHTS:
                    name = node.input[node.op_type != "Gather"]
                    self._weights[layer_of[node.name]][name] = (node.op_type, stored[name])
                if node.op_type in ("Conv", "MatMul"):
                    copy.input[0] = f"{node.name}/rounded"
                    nodes += _rounding(node.input[0], copy.input[0], switch)
                if is_static and node.output[0] not in rectified:
                    copy.output[0] = f"{node.name}/exact"
                    after = _rounding(copy.output[0], node.output[0], switch)
            nodes += [copy, *after]
        graph.ClearField("node")
        graph.node.extend(nodes)
        # A feed can override an initializer that is also an input.
        inputs: dict[str, Any] = {_switch(layer): [] for layer in self.layers} | {
            name: tensor.dims
            for found in self._weights.values()
            for name, (_, tensor) in found.items()
        }
        graph.input.extend(
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in inputs.items()
        )

    def feed(self, layer: str | None) -> Mapping[str, np.ndarray]:
        """The further inputs that make `layer` round, and no other."""
        feed = {_switch(other): np.array(other == layer, "float32") for other in self.layers}
        for name, (op_type, tensor) in self._weights.get(layer or "", {}).items():
            feed[name] = rounded(op_type, numpy_helper.to_array(tensor, str(self._folder)))
        return feed


def _switch(layer: str) -> str:
    return f"{layer}/switch"


def _rounding(x: str, y: str, switch: str) -> list[onnx.NodeProto]:
    whole, scale, zero, back, error, shown = (f"{x}/{y}/{n}" for n in range(6))
    return [
        helper.make_node("DynamicQuantizeLinear", [x], [whole, scale, zero]),
        helper.make_node("DequantizeLinear", [whole, scale, zero], [back]),
        helper.make_node("Sub", [back, x], [error]),
        helper.make_node("Mul", [error, switch], [shown]),
        helper.make_node("Add", [x, shown], [y]),
    ]
