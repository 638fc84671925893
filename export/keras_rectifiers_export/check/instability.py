"""Finding the examples on which a model amplifies rounding until its own answer is unreliable.

A deep network can do that on inputs unlike its data. The noise then tips its gates, and a few
noisy runs no longer show how far each single value could move.
"""

import itertools
from collections.abc import Collection

import numpy as np

from ..aliases import TfTensor
from ..capture.record import Tensor
from ..capture.replay import replay
from . import rounding
from .cases import Case
from .policy import Policy

_UNSTABLE = 0.01  # Ten thousand times what one op's rounding does.
_PROBES = 256  # Values kept of each layer's output, for each example.
_MANY = 16  # Values for each example, from which a layer alone can show that it is unstable.
_RUNS = 4


def largest_moves(case: Case, tensors: Collection[Tensor]) -> dict[Tensor, np.ndarray]:
    """For each example, the most that the noise moved any value of a tensor, or 0 if it is stable.

    Most values of a layer up to it have to move, which one borderline value can't bring about.
    """
    layers = set(case.trace.taps.values())
    exact: dict[Tensor, np.ndarray] = {}
    moves = {tensor: np.zeros(case.rows) for tensor in tensors}
    upset = np.zeros(case.rows, bool)

    def watch(tensor: Tensor, value: TfTensor) -> None:
        if not tensor.dtype.is_floating or (tensor not in layers and tensor not in moves):
            return
        y = np.asarray(value)
        if y.shape[:1] != (case.rows,) or not y.size:
            return
        y = y.reshape(case.rows, -1)
        if tensor not in moves:
            y = y[:, np.random.default_rng(0).integers(y.shape[1], size=_PROBES)]
        y = np.where(np.isfinite(y), y, 0).astype(float)
        if (before := exact.setdefault(tensor, y)).shape != y.shape:
            return
        moved, sizes = np.abs(y - before), np.abs(before)
        is_upset = np.mean(moved > _UNSTABLE * sizes, axis=1) > 0.5
        if tensor in moves:
            most = moved.max(axis=1)
            counts = (upset | (is_upset & (y.shape[1] >= _MANY))) & (
                most > _UNSTABLE * sizes.max(axis=1)
            )
            moves[tensor] = np.maximum(moves[tensor], most * counts)
        upset[:] |= is_upset

    replay(case.trace.graph, case.inputs, watch=watch)
    # At the model's own precision, whatever the file's.
    for run in itertools.islice(rounding.noisy_runs(case, Policy(), coarse=False), _RUNS):
        upset[:] = False
        run(watch)
        if not upset.any():
            break
    return moves
