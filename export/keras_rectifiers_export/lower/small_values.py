"""Which tensors must keep their relative accuracy as they approach 0.

Runtimes compute a sigmoid, and the activations built on one, to within a rounding of 1. That is
harmless in a gate, and ruins `log(sigmoid(x))`.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..capture.constants import Constants
from ..capture.record import MOVES, Graph, Op, Tensor

_ADDITIONS = {"Add", "AddV2", "BiasAdd", "Sub"}
# A small result of these comes from values that are large, or that cancel.
_FORGETS_SMALL = set(
    "Cos Cosh Erfc Exp FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 Log LogSoftmax "
    "PyFuncStateless Reciprocal Rsqrt Shape Sigmoid Size Softmax Softplus".split()
)
_NOT_SMALL = 1e-2  # An error of 1e-7 is 1e-5 of a sum with a constant of this size.
_SMALLEST_EPSILON = 1e-7  # Added to a mean square, it bounds what a normalization can magnify.
_DECISIONS = {"ArgMax", "ArgMin", "Greater", "GreaterEqual", "Less", "LessEqual", "TopKV2"}


def magnified(graph: Graph) -> set[Tensor]:
    """The tensors whose small values reach a logarithm, a root or a denominator."""
    ops = list(graph.all_ops())
    constants, makers = Constants(ops), {y: op for op in ops for y in op.outputs}
    found = {x for op in ops for x in _magnified_by(op)}
    for _ in range(1 + any(op.bodies for op in ops)):  # A loop's outputs come round again.
        for op in reversed(ops):
            if found.isdisjoint(op.outputs) and not any(
                not found.isdisjoint(body.inputs) for body in op.bodies
            ):
                continue
            found.update(y for body in op.bodies for y in body.outputs)
            if _keeps_small(op, constants, makers):
                found.update(x for x in op.inputs if not x.dtype.is_integer and not x.dtype.is_bool)
    return found


def _keeps_small(op: Op, constants: Constants, makers: Mapping[Tensor, Op]) -> bool:
    for x, other in (op.inputs, op.inputs[::-1]) if op.type in _ADDITIONS else ():
        value = constants.value_of(x)
        least = _SMALLEST_EPSILON if _is_mean_square(other, makers) else _NOT_SMALL
        if value is not None and np.size(value) and np.median(np.abs(value)) >= least:
            return False
    return op.type not in _FORGETS_SMALL


def _is_mean_square(tensor: Tensor, makers: Mapping[Tensor, Op]) -> bool:
    while (op := makers.get(tensor)) and (op.type in MOVES or op.type in ("Mean", "Sub", "Sum")):
        tensor = op.inputs[0]
    is_product = op is not None and op.type == "Mul" and op.inputs[0] is op.inputs[1]
    return is_product or (op is not None and op.type in ("Pow", "Square", "SquaredDifference"))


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
    if op.type in ("Div", "DivNoNan", "RealDiv", "Xdivy", "Xlogy"):
        return op.inputs[1:]
    return op.inputs if op.type in ("Atan2", "Log", "Reciprocal", "Rsqrt", "Sqrt") else ()


def _sources(ops: Sequence[Op], tensors: Iterable[Tensor]) -> set[Tensor]:
    found = set(tensors)
    for op in reversed(ops):
        if not found.isdisjoint(op.outputs):
            found.update(op.inputs)
    return found
