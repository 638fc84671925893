"""The activations that PyTorch has a kernel for. Those widen half types inside the kernel.

Each takes its formula's arguments, and gives None for those that the kernel doesn't cover.
"""

import math
from typing import Any

import keras
import torch
from torch.nn import functional

from .. import arguments as check
from ..tensors import Formula, Tensor, like


def _rrelu(x: Tensor, lower: float, upper: float, training: bool, seed: Any) -> Tensor:
    lower, upper = check.slope_range(lower, upper)
    if not training or x.is_meta:
        return functional.leaky_relu(x, (lower + upper) / 2)
    state = _next_state(seed)
    # On a CPU the kernel draws one number at a time, and a compiler can't take a generator.
    if x.is_cpu or torch.compiler.is_compiling():
        slopes = _uniform(state, list(x.shape), lower, upper, x.device).to(x.dtype)
        return (
            functional.prelu(x.reshape(1, -1), slopes.flatten()).view(x.shape) if x.numel() else x
        )
    return torch.rrelu(x, lower, upper, True, _generator(state, x.device))


def _next_state(seed: Any) -> Tensor:
    if isinstance(seed, keras.random.SeedGenerator):
        state = seed.state.value.clone()  # Its own `next` breaks a compiled graph.
        seed.state.assign(state + torch.arange(2, dtype=state.dtype, device=state.device))
        return state
    if seed is None:
        return torch.randint(2**31, (2,))
    return torch.tensor([seed, 0]) if isinstance(seed, int) else seed


def _generator(state: Tensor, device: torch.device) -> torch.Generator:
    """Seeded as Keras seeds its own."""
    return torch.Generator(device).manual_seed(sum(state.tolist()) & 0xFFFFFFFF)


@torch.library.custom_op("keras_rectifiers::uniform", mutates_args=())
def _uniform(
    state: torch.Tensor, shape: list[int], low: float, high: float, device: torch.device
) -> torch.Tensor:
    """An op of its own, since Keras's seeded draws break a compiled graph."""
    empty = torch.empty(shape, dtype=torch.float32, device=device)
    return empty.uniform_(low, high, generator=_generator(state, device))


@_uniform.register_fake
def _(state: Tensor, shape: list[int], low: float, high: float, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=device)


def _trec(x: Tensor, threshold: float, keep_threshold: bool, training: bool) -> Tensor:
    if not (keep_threshold or training):
        return torch.relu(x)
    return functional.threshold(x, _rounded(threshold, x.dtype), 0)


@torch.compiler.assume_constant_result
def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=dtype, device="cpu").item()


def _gelu(x: Tensor, approximate: str) -> Tensor:
    return None if approximate == "sigmoid" else functional.gelu(x, approximate=approximate)


def _prelu(x: Tensor, alpha: Tensor) -> Tensor:
    alpha = like(alpha, x)
    if alpha.numel() == 1 and alpha.ndim <= x.ndim:
        return functional.prelu(x, alpha.flatten())
    # The kernel wants one slope for each entry of the second axis.
    before, width = x.ndim - alpha.ndim, alpha.numel()
    if before < 0 or not x.numel() or not x.shape[before] == alpha.shape[0] == width:
        return None
    rows = x.reshape(math.prod(x.shape[:before]), width, *x.shape[before + 1 :])
    return functional.prelu(rows, alpha.flatten()).reshape(x.shape)


def _top_k(x: Tensor, k: int, axis: int) -> Tensor:
    """PyTorch's top-k takes any of several equal values, so those are counted from the start."""
    if not x.numel():
        return x
    plain = x.detach()
    values = plain.topk(min(k, x.shape[axis]), axis).values
    last = values.narrow(axis, -1, 1).nan_to_num(math.inf, math.inf, -math.inf)
    is_last, room = plain == last, (values == last).sum(axis, keepdim=True)
    is_late = is_last.cumsum(axis, dtype=torch.int32) > room
    # Adding −inf leaves the ReLU, which keeps only its output, as the one step to differentiate.
    dropped = (plain < last) | (is_last & is_late)
    return torch.relu(x - torch.where(dropped, math.inf, 0).to(x.dtype))


OPS: dict[str, Formula] = {
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "rrelu": _rrelu,
    "trec": _trec,
    # The kernel returns x from the threshold on. Its default of 20 is 2e-9 too low.
    "softplus": lambda x: functional.softplus(x, threshold=40),
    "elu": functional.elu,
    "silu": functional.silu,
    "eswish": lambda x, beta: functional.silu(x) * beta,
    "gelu": _gelu,
    "mish": functional.mish,
    "hard_swish": functional.hardswish,
    "prelu": _prelu,
    "relu6": functional.relu6,
    "selu": functional.selu,
    "celu": functional.celu,
    "top_k": _top_k,
}
