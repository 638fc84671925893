"""Running a formula so that the backward pass keeps only its input and parameters."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from ..tensors import Formula, Tensor, as_tensor, wide_dtype

Arguments = dict[str, Any]
# From the output's gradient, x and the formula's arguments: the gradient of x, and by name those
# of the arguments, which may still need summing over the axes that they broadcast along.
Derivative = Callable[..., tuple[Tensor, Arguments]]

# On a CPU a formula's steps run on this many elements at a time, so that they stay in the cache.
_BLOCK = 2**17


def is_eager() -> bool:
    """False under a compiler or a `torch.func` transform, which want the formula as it is."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not torch._C._are_functorch_transforms_active()


def apply(formula: Formula, derivative: Derivative | None, x: Tensor, given: Arguments) -> Tensor:
    dtype = wide_dtype(x)
    tensors = {name: as_tensor(v, dtype) for name, v in given.items() if _is_array(v)}
    if any(value is None for value in given.values()):  # Only the formula knows that default.
        derivative = None
    is_repeatable = "seed" not in given
    if not (is_eager() and is_repeatable and all(_broadcasts(t, x) for t in tensors.values())):
        return formula(x, **given)
    return _Recomputed.apply((formula, derivative, given, list(tensors)), x, *tensors.values())


def _is_array(value: Any) -> bool:
    return isinstance(value, keras.Variable | list | tuple) or hasattr(value, "shape")


def _broadcasts(tensor: Tensor, x: Tensor) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(x.shape), strict=False)
    return tensor.ndim <= x.ndim and all(own in (1, wanted) for own, wanted in pairs)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Any, x: Tensor, *tensors: Tensor) -> Tensor:
        ctx.job = formula, _, given, names = job
        ctx.save_for_backward(x, *tensors)
        arguments = given | dict(zip(names, tensors, strict=True))
        return _joined(x, (formula(rows, **arguments) for rows in blocks(x, _rank(tensors))))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        (formula, derivative, given, names), (x, *tensors) = ctx.job, ctx.saved_tensors
        arguments = given | dict(zip(names, tensors, strict=True))
        # A second derivative needs a first that is itself differentiable.
        if (is_nested := torch.is_grad_enabled()) or derivative is None:
            with torch.enable_grad():
                y = formula(x, **arguments)
            wanted = [tensor for tensor in (x, *tensors) if tensor.requires_grad]
            found = iter(torch.autograd.grad(y, wanted, upstream, create_graph=is_nested))
            return None, *(next(found) if t.requires_grad else None for t in (x, *tensors))
        totals: Arguments = {}
        rank = _rank(tensors)

        def for_x(g: Tensor, rows: Tensor) -> Tensor:
            gradient, others = derivative(g, rows, **arguments)
            for name in names:
                part = others[name].sum_to_size(arguments[name].shape)
                totals[name] = totals[name] + part if name in totals else part
            return gradient

        gradient = _joined(x, map(for_x, blocks(upstream, rank), blocks(x, rank)))
        return None, gradient, *totals.values()


def _rank(tensors: Any) -> int:
    return max((tensor.ndim for tensor in tensors), default=0)


def blocks(x: Tensor, whole_axes: int) -> tuple[Tensor, ...]:
    """A large tensor on a CPU in parts, each of which has the last `whole_axes` whole."""
    if not x.is_cpu or x.numel() <= 2 * _BLOCK:
        return (x,)
    shared_axes = x.ndim - whole_axes
    if not shared_axes:
        return (x,)
    rows = x.flatten(0, shared_axes - 1)
    return rows.split(math.ceil(_BLOCK * len(rows) / x.numel()))


def _joined(x: Tensor, blocks: Iterator[Tensor]) -> Tensor:
    """The blocks as one tensor with the shape and dtype of x. Each is freed before the next."""
    block = next(blocks)
    if block.shape == x.shape:
        return block.to(x.dtype)
    result = x.new_empty(x.shape)
    for part in result.view(-1, *block.shape[1:]).split(len(block)):
        part.copy_(block)
        block = next(blocks, None)
    return result
