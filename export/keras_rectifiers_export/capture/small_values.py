"""Which tensors must keep their relative accuracy as they approach 0.

Runtimes compute a sigmoid, and the activations built on one, to within a rounding of 1. That is
harmless in a gate, and ruins `log(sigmoid(x))`.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from .record import Graph, Op, Tensor

MOVES = frozenset(
    "BroadcastTo Cast CheckNumerics ConcatV2 EnsureShape ExpandDims GatherV2 Identity "
    "IdentityN Pack Pad Reshape ReverseV2 Select SelectV2 Slice Split SplitV Squeeze "
    "StopGradient StridedSlice Tile Transpose Unpack".split()
)
_KEEPS_SMALL = MOVES | set(
    "Abs AddN AddV2 ClipByValue Cumprod Cumsum DivNoNan Max Maximum Mean Min Minimum Mul "
    "Neg Prod RealDiv Relu Sum".split()
)
_DECISIONS = {"ArgMax", "ArgMin", "Greater", "GreaterEqual", "Less", "LessEqual", "TopKV2"}


def magnified(graph: Graph) -> set[Tensor]:
    """The tensors whose small values reach a logarithm, a root or a denominator."""
    ops = list(graph.all_ops())
    found = {x for op in ops for x in _magnified_by(op)}
    # A square is a norm's, and the large values decide that.
    passing = [
        op for op in ops if op.type in _KEEPS_SMALL and len(set(op.inputs)) == len(op.inputs)
    ]
    return _sources(passing, found)


def exposed(graph: Graph) -> set[Tensor]:
    """The tensors that are returned, ranked or compared, at most moved or scaled on the way."""
    ops = list(graph.all_ops())
    found = {*graph.outputs, *(x for op in ops if op.type in _DECISIONS for x in op.inputs)}
    return _sources([op for op in ops if op.type in MOVES or _scales(op)], found)


def _scales(op: Op) -> bool:
    return op.type in ("Mul", "RealDiv") and any(x.value is not None for x in op.inputs)


def _magnified_by(op: Op) -> Sequence[Tensor]:
    if op.type == "Pow":
        exponent = op.inputs[1].value
        return op.inputs[:1] if exponent is None or np.min(exponent) < 1 else ()
    if op.type in ("RealDiv", "DivNoNan", "Xlogy"):
        return op.inputs[1:]
    return op.inputs if op.type in ("Log", "Reciprocal", "Rsqrt", "Sqrt") else ()


def _sources(ops: Sequence[Op], tensors: Iterable[Tensor]) -> set[Tensor]:
    found = set(tensors)
    for op in reversed(ops):
        if not found.isdisjoint(op.outputs):
            found.update(op.inputs)
    return found
