"""Evening out the channels between two convolutions, which have one range for all of them.

A ReLU gives the same result before or after a positive factor. So a factor for each channel can go
into the filters before it and out of the weights after it, at no cost (Nagel et al. 2019).
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ..check import runners
from ..graph.values import constant, only_reader, operands
from ..write import onnx_file
from . import calibration, convolutions
from .products import channel_factors

_KEEP_FACTORS = ("LeakyRelu", "MaxPool", "Relu")


def equalized(exact: runners.OnnxFile, probes: Sequence[calibration.Feed]) -> runners.OnnxFile:
    """A float32 file that computes the same, beside `exact`."""
    model = ir.load(exact.path)
    links = list(_links(model.graph))
    if not links:
        return exact
    inputs = {str(conv.name): (str(between.name), 1) for conv, between in links}
    seen = calibration.observe(exact, inputs, probes)
    for conv, between in links:
        kernels = (np.asarray(constant(reader.inputs[1])) for reader in between.consumers())
        matrices = [np.abs(k).reshape(*k.shape[:2], -1).max(axis=2).T for k in kernels]
        factors = channel_factors(seen[str(conv.name)].peak, matrices, may_spare=False)
        for weights in operands(conv)[1:]:
            _scale(weights, factors, axis=0)
        for reader in between.consumers():
            _scale(operands(reader)[1], 1 / factors, axis=1)
    path = exact.path.with_name("equalized.onnx")
    onnx_file.save(ir.external_data.load_to_model(model), path, exact.metadata)
    (file := runners.OnnxFile(path)).release()
    return file


def _links(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Each convolution whose result only other ones read, with that result."""
    for conv in convolutions.candidates(graph):
        between = conv.outputs[0]
        while step := only_reader(between, *_KEEP_FACTORS):
            between = step.outputs[0]
        readers = between.consumers()
        are_plain = all(x.attributes.get_int("group", 1) == 1 for x in readers)
        if (
            not between.is_graph_output()
            and are_plain
            and all(map(_owns_weights, (conv, *readers)))
        ):
            yield conv, between


def _owns_weights(node: ir.Node) -> bool:
    weights = operands(node)[1:]
    return node.op_type == "Conv" and all(x.is_initializer() and only_reader(x) for x in weights)


def _scale(weights: ir.Value, factors: np.ndarray, axis: int) -> None:
    array = np.asarray(constant(weights))
    along = factors.reshape(-1, *[1] * (array.ndim - 1 - axis))
    weights.const_value = ir.tensor(array * along, name=weights.name)
