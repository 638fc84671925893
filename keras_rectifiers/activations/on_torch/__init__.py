"""Running the activations on PyTorch, where each step of a formula is a kernel and a tensor.

In order of preference, an activation runs as PyTorch's own op (`native`), or as its formula with
a backward pass that keeps only the input (`recompute`, with `derivatives`).
"""

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..tensors import Formula, Tensor
from . import native, recompute
from .derivatives import DERIVATIVES


def lean(name: str, formula: Formula) -> Formula:
    """The activation of that name, in the form that costs least."""
    op, derivative = native.OPS.get(name), DERIVATIVES.get(name)

    def run(x: Tensor, **arguments: Any) -> Tensor:
        if op is not None and (y := op(x, **arguments)) is not None:
            return y
        return recompute.apply(formula, derivative, x, arguments)

    return run


def gated(value: Tensor, gate: Tensor, activate: Formula) -> Tensor:
    """value·activate(gate), without keeping the activated gate."""
    if not torch.is_grad_enabled() or not recompute.is_eager():
        return value * activate(gate)
    return checkpoint(
        lambda value, gate: value * activate(gate),
        *(value, gate),
        use_reentrant=False,
        preserve_rng_state=False,
        determinism_check="none",
    )
