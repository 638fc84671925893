"""Running the activations on PyTorch, where each step of a formula is a kernel and a tensor.

In order of preference, an activation runs as PyTorch's own op (`native`), or as its formula with
a backward pass that keeps only the input (`recompute`, with `derivatives`).
"""

import functools
from typing import Any

import torch

from ..tensors import Formula, Tensor
from . import native, recompute
from .derivatives import DERIVATIVES


def lean(name: str, formula: Formula) -> Formula:
    """The activation of that name, in the form that costs least."""
    op, derivative = native.OPS.get(name), DERIVATIVES.get(name)

    def run(x: Tensor, **arguments: Any) -> Tensor:
        if op is not None and (y := op(x, **arguments)) is not None:
            return y
        return recompute.apply(formula, derivative, x, arguments, is_stacked=name == "apl")

    return run


def gated(value: Tensor, gate: Tensor, function: Any, given: recompute.Arguments) -> Tensor:
    """value·function(gate, **given), without keeping the activated gate."""
    # The backward pass needs the weights as they are now, which `stateless_call` soon takes back.
    tensors = recompute.tensors_in(given, gate)
    activate: Formula = functools.partial(function.unchecked, **given | tensors)
    if not torch.is_grad_enabled() or not recompute.is_plain_forward(
        value, gate, *tensors.values()
    ):
        return value * activate(gate)
    if function.__name__ == "relu":  # The usual kernel keeps its output, and this one its input.
        activate = functools.partial(torch.threshold, threshold=0, value=0)
    return _Product.apply(activate, value, gate, activate(gate))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activate: Formula, value: Tensor, gate: Tensor, active: Tensor) -> Tensor:
        ctx.activate = activate
        ctx.save_for_backward(value, gate)
        return value * active

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        value, gate = ctx.saved_tensors
        active = ctx.activate(gate)
        is_plain = recompute.is_plain_backward(upstream)
        for_value = active.mul_(upstream) if is_plain else active * upstream
        return None, for_value, None, upstream * value
