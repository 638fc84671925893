"""Finding the examples whose answer hangs on the order of scores that are tied within rounding.

A few noisy runs can't try every order of many such scores, as a detector's boxes may have.
"""

import numpy as np

from ..aliases import TfTensor
from ..capture.record import Graph, Tensor, TfOp
from ..capture.replay import replay
from . import rounding
from .cases import Case
from .policy import VISIBLE, Policy


def _ranks(op: TfOp) -> bool:
    inner = (step for body in op.bodies for step in body.ops)
    return op.type == "TopKV2" or "NonMaxSuppression" in op.type or any(map(_ranks, inner))


def after_a_ranking(graph: Graph) -> set[Tensor]:
    """The tensors that depend on the order of some scores. The best scores themselves don't."""
    found: set[Tensor] = set()
    for op in graph.ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
        elif _ranks(op):
            found.update(op.outputs[op.type == "TopKV2" :])
    return found


def reordered_rows(case: Case, policy: Policy) -> np.ndarray:
    """The examples in which rounding alone visibly changes an output that follows a ranking."""
    graph, rows = case.trace.graph, np.zeros(case.rows, bool)
    exact = dict(zip(graph.outputs, replay(graph, case.inputs), strict=True))
    watched = after_a_ranking(graph) & {y for y in exact if y.dtype.is_numeric}

    def watch(tensor: Tensor, value: TfTensor) -> None:
        if tensor not in watched:
            return
        before, after = exact[tensor], np.asarray(value)
        if before.shape != after.shape:
            rows[:] = True
            return
        least = VISIBLE * np.abs(before).max(initial=0) if tensor.dtype.is_floating else 0
        moved = np.abs(after.astype(float) - before) > least
        is_by_row = moved.shape[:1] == rows.shape
        rows[:] |= moved.any(axis=tuple(range(1, moved.ndim)) if is_by_row else None)

    for run in rounding.noisy_runs(case, policy, coarse=False):
        if not rows.all():
            run(watch)
    return rows
