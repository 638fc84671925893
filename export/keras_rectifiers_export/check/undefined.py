"""Finding the generated examples to which Keras has no answer that a file could be held to."""

import contextlib
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..aliases import TfTensor
from ..capture.record import MOVES, TfOp
from ..capture.replay import Rejected, replay, run_op
from ..inputs.sizes import most_turns
from .cases import Case
from .policy import LIMITS, Policy

# What these do with a NaN depends on the order in which a kernel happens to work.
_UNSPECIFIED_ON_NAN = (
    *("CropAndResize", "ImageProjectiveTransform", "MaxPool", "NonMaxSuppression", "Resize"),
    *("ScaleAndTranslate", "SegmentM", "TensorScatterM", "TopK", "Unique", "UnsortedSegmentM"),
)


class _Rows:
    """The examples in which something was found."""

    def __init__(self, count: int) -> None:
        self.found = np.zeros(count, bool)

    def note(self, places: np.ndarray) -> None:
        if places.shape[:1] == self.found.shape:
            self.found |= places.any(axis=tuple(range(1, places.ndim)))
        elif places.any():
            self.found[:] = True


def undefined_rows(case: Case, policy: Policy) -> np.ndarray:
    """Where a layer overflows, a float doesn't fit the integer it is cast to, or NaN is ranked."""
    rows, graph = _Rows(case.rows), case.trace.graph
    watched = {tensor for tap, tensor in case.trace.taps.items() if tap.kind == "output"}
    watched |= set(graph.outputs)

    def step(op: TfOp, inputs: Sequence[TfTensor]) -> Sequence[Any]:
        results = run_op(op, inputs)
        if op.type == "Cast" and op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_integer:
            x, limits = np.trunc(np.asarray(inputs[0], float)), op.outputs[0].dtype
            rows.note(~((x >= limits.min) & (x <= limits.max)))
        for tensor, x in zip(op.inputs, inputs, strict=True):
            if op.type.startswith(_UNSPECIFIED_ON_NAN) and tensor.dtype.is_floating:
                rows.note(np.isnan(np.asarray(x)))
            # To return an infinity is an answer like any other, and to compute with one isn't.
            if tensor in watched and tensor.dtype.is_floating and op.type not in MOVES:
                rows.note(np.isinf(np.asarray(x)))
        for tensor, value in zip(op.outputs, results, strict=True):
            if case.gain > 1 and tensor.dtype.name in LIMITS and tensor in watched:
                largest = float(ml_dtypes.finfo(policy.precision(tensor.dtype.name)).max)
                rows.note(~(np.abs(np.asarray(value)) <= largest))
        return results

    with contextlib.suppress(Rejected), np.errstate(all="ignore"):
        replay(graph, case.inputs, step, most_turns=most_turns(case.inputs), step_in_loops=run_op)
    return rows.found


def rows_with_nan(case: Case) -> tuple[np.ndarray, str | None]:
    """The examples for which some layer gives NaN, and the first such layer."""
    rows, culprits = _Rows(case.rows), []
    outputs = {tensor for tap, tensor in case.trace.taps.items() if tap.kind == "output"}
    makers = {y: op.layer for op in case.trace.graph.ops for y in op.outputs if y in outputs}

    def watch(tensor: Any, value: Any) -> None:
        if tensor in makers and tensor.dtype.is_floating and (nan := np.isnan(value)).any():
            rows.note(nan)
            culprits.append(makers[tensor])

    with contextlib.suppress(Rejected):
        replay(case.trace.graph, case.inputs, watch=watch)
    return rows.found, next(iter(culprits), None)
