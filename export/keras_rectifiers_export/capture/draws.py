"""The random numbers that a model draws at inference."""

import re
from collections.abc import Collection

from .record import Graph, Tensor, TfOp

_ANY = re.compile(r"Random(?!Get)|TruncatedNormal|Multinomial|StatelessShuffle")
# By distribution: the op that draws afresh each time, and the op that takes a seed.
OPS = {
    "normal": ("RandomStandardNormal", "StatelessRandomNormal"),
    "uniform": ("RandomUniform", "StatelessRandomUniform"),
}


def is_draw(op: TfOp) -> bool:
    return bool(_ANY.search(op.type))


def distribution_of(op: TfOp) -> str | None:
    """None for an op that draws nothing, or from a distribution that a file can't."""
    return next((name for name, types in OPS.items() if op.type.removesuffix("V2") in types), None)


def first_repeating(graph: Graph, changing: Collection[Tensor]) -> TfOp | None:
    """A draw whose seed is the same in every call. `changing` are the variables that aren't."""
    fresh = set(changing)
    for op in graph.ops:
        if is_draw(op) and not op.schema.is_stateful and fresh.isdisjoint(op.inputs[1:]):
            return op
        is_source = op.type == "RngReadAndSkip" or is_draw(op)
        if is_source or (op.type not in ("Shape", "Size") and not fresh.isdisjoint(op.inputs)):
            fresh.update(op.outputs)
    return None
