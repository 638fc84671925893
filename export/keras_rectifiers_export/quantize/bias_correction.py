"""Taking the average effect of rounded weights out of a layer's bias.

Inputs after a ReLU or a norm have means far from 0, so most of what rounding the weights does to
an output is a constant (Nagel et al. 2019).
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from ..graph.values import constant, only_reader, operands
from .quantizer import rounded


def channel_means(op_type: str, x: np.ndarray) -> np.ndarray:
    """For one batch of a Conv's or a MatMul's input."""
    x = np.moveaxis(x, 1, -1) if op_type == "Conv" else x
    return np.nan_to_num(x.reshape(-1, x.shape[-1]).mean(axis=0, dtype=float), posinf=0, neginf=0)


def correct_biases(
    model: ir.Model, names: Collection[str], means: Mapping[str, np.ndarray]
) -> None:
    """For the nodes in `names` that have a bias of their own. `means` is by node."""
    for node in model.graph:
        if node.name not in names or node.name not in means:
            continue
        weights, mean = np.asarray(constant(node.inputs[1])), means[str(node.name)]
        error = rounded(node.op_type, weights) - weights
        if node.op_type == "Conv":
            groups = mean.reshape(-1, weights.shape[1])
            per_filter = np.repeat(groups, len(weights) // len(groups), axis=0)
            shift = (error.reshape(*per_filter.shape, -1).sum(axis=2) * per_filter).sum(axis=1)
            bias = node.inputs[2] if len(node.inputs) > 2 else None
        else:
            add, shift = only_reader(node.outputs[0], "Add"), mean @ error
            bias = next((x for x in operands(add) if x.is_initializer()), None) if add else None
        old = constant(bias)
        if bias is not None and old is not None and old.shape == shift.shape:
            own = ir.val(
                f"{node.name}/bias", const_value=ir.tensor((old - shift).astype("float32"))
            )
            model.graph.register_initializer(own)  # The old one may be shared.
            reader = node if node.op_type == "Conv" else add
            assert reader is not None
            reader.replace_input_with(reader.inputs.index(bias), own)
