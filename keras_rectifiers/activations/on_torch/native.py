"""The activations that PyTorch has a kernel for. Those widen half types inside the kernel.

Each takes its formula's arguments, and gives None for those that the kernel doesn't cover.
"""

import math
from typing import Any

import torch
from torch.nn import functional

from .. import arguments as check
from ..tensors import Formula, Tensor, like
from .recompute import blocks, is_eager
from .seeds import next_state


def _rrelu(x: Tensor, lower: float, upper: float, training: bool, seed: Any) -> Tensor:
    lower, upper = check.slope_range(lower, upper)
    if not training or x.is_meta:
        return functional.leaky_relu(x, (lower + upper) / 2)
    state = next_state(seed)
    if torch.compiler.is_compiling():
        slopes = _uniform_op(state, list(x.shape), lower, upper, x.device)
    elif x.is_cpu:  # There the kernel draws one number at a time.
        slopes = _uniform(state, list(x.shape), lower, upper, x.device)
    else:
        return torch.rrelu(x, lower, upper, True, _generator(state, x.device))
    slopes = slopes.to(x.dtype).flatten()
    return _sloped(x.reshape(1, -1), slopes).view(x.shape) if x.numel() else x


def _generator(state: Tensor, device: torch.device) -> torch.Generator:
    """Seeded as Keras seeds its own."""
    return torch.Generator(device).manual_seed(sum(state.tolist()) & 0xFFFFFFFF)


def _uniform(
    state: torch.Tensor, shape: list[int], low: float, high: float, device: torch.device
) -> torch.Tensor:
    empty = torch.empty(shape, dtype=torch.float32, device=device)
    return empty.uniform_(low, high, generator=_generator(state, device))


# A generator breaks a compiled graph, unless it is inside an op.
_uniform_op = torch.library.custom_op("keras_rectifiers::uniform", _uniform, mutates_args=())


@_uniform_op.register_fake
def _(state: Tensor, shape: list[int], low: float, high: float, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=device)


def _trec(x: Tensor, threshold: float, keep_threshold: bool, training: bool) -> Tensor:
    if not (keep_threshold or training):
        return torch.relu(x)
    return torch.threshold(
        x, threshold if x.element_size() > 2 else _rounded(threshold, x.dtype), 0
    )


@torch.compiler.assume_constant_result
def _rounded(number: float, dtype: torch.dtype) -> float:
    """The kernel would compare a half type with the number in float32."""
    return torch.tensor(number, dtype=dtype, device="cpu").item()


def _gelu(x: Tensor, approximate: str) -> Tensor:
    return None if approximate == "sigmoid" else functional.gelu(x, approximate=approximate)


def _sloped(x: Tensor, slopes: Tensor) -> Tensor:
    """Autocast would run this one op in a half type, and none of the other activations."""
    if not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        return functional.prelu(x, slopes)
    with torch.autocast(x.device.type, enabled=False):
        return functional.prelu(x, slopes)


def _prelu(x: Tensor, alpha: Tensor) -> Tensor:
    alpha = like(alpha, x)
    if alpha.numel() == 1 and alpha.ndim <= x.ndim:
        return _sloped(x, alpha.flatten())
    # The kernel wants one slope for each entry of the second axis.
    before, width = x.ndim - alpha.ndim, alpha.numel()
    if before < 0 or not x.numel() or not x.shape[before] == alpha.shape[0] == width:
        return None
    rows = x.reshape(math.prod(x.shape[:before]), width, *x.shape[before + 1 :])
    return _sloped(rows, alpha.flatten()).reshape(x.shape)


def _top_k(x: Tensor, k: int, axis: int) -> Tensor:
    if not x.numel():
        return x
    rows, k = x.transpose(axis, -1), min(k, x.shape[axis])
    parts = blocks(rows.detach(), 1) if is_eager() else [rows.detach()]
    places = torch.cat([_largest(part, k) for part in parts]).view(*rows.shape[:-1], k)
    kept = torch.relu(rows.gather(-1, places))
    return rows.new_zeros(()).expand_as(rows).scatter(-1, places, kept).transpose(axis, -1)


def _largest(x: Tensor, k: int) -> Tensor:
    """The places of the k largest. PyTorch's top-k would take any of several equal values."""
    keys = x.to(torch.float64, copy=True).nan_to_num_(math.inf, math.inf)
    if x.dtype == torch.float64:
        return keys.argsort(dim=-1, descending=True, stable=True)[..., :k]
    # Positive floats are in the order of their bits, whose last 29 are free to hold a place.
    keys = keys.view(torch.int64).add_(torch.arange(x.shape[-1], 0, -1, device=x.device))
    return keys.topk(k, sorted=False).indices


def _maxout(x: Tensor, pieces: int, axis: int) -> Tensor:
    runs = check.runs_in(tuple(x.shape), pieces, axis)
    parts = x.unflatten(axis, (runs, pieces))
    if pieces == 2:  # Many times faster than a reduction over so short an axis.
        return torch.maximum(*parts.unbind(axis % x.ndim + 1))
    return parts.amax(axis % x.ndim + 1)


OPS: dict[str, Formula] = {
    "maxout": _maxout,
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
