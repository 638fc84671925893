"""Each activation as ONNX nodes: the standard op, and the form that is fastest on the CPU.

A form gives the bare activation. `emit` adds the scale and shift, which the folding pass then
moves into a neighbour where it can.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder
from .layout import follows_convolution, takes_a_scale
from .recognize import Activation

Form = Callable[..., ir.Value]


def _silu(op: Builder, x: ir.Value) -> ir.Value:
    return op.Mul(x, op.Sigmoid(x))  # onnxruntime fuses this pair.


def _swish(op: Builder, x: ir.Value, beta: float) -> ir.Value:
    return op.Mul(x, op.Sigmoid(op.Mul(x, beta)))


def _dsilu(op: Builder, x: ir.Value) -> ir.Value:
    # HardSigmoid gives 1 − s without leaving the blocked layout, as Sub would.
    s = op.Sigmoid(x)
    return op.Add(s, op.Mul(op.Mul(x, s), op.HardSigmoid(s, alpha=-1.0, beta=1.0)))


def _gelu_from_erf(op: Builder, x: ir.Value) -> ir.Value:
    # The order that onnxruntime's own fusion looks for.
    with op.tagging(in_gelu=True):
        return op.Mul(op.Mul(x, 0.5), op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0))


def _gelu_from_tanh(op: Builder, x: ir.Value) -> ir.Value:
    gain = math.sqrt(2 / math.pi)
    inner = op.Mul(x, op.Add(op.Mul(op.Mul(x, x), gain * 0.044715), gain))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))


def _exponential(
    op: Builder, x: ir.Value, alpha: float, width: float = 1.0, accurate: bool = False
) -> ir.Value:
    """x if x > 0, else alpha·(e^(x/width) − 1)."""
    left = op.Min(x, 0.0)
    if accurate:  # eᵘ − 1 = 2t/(1 − t) with t = tanh(u/2), which doesn't cancel near 0.
        t = op.Tanh(op.Mul(left, 0.5 / width))
        left = op.Div(op.Mul(t, 2 * alpha), op.Sub(1.0, t))
    else:
        left = op.Sub(op.Exp(left if width == 1 else op.Mul(left, 1 / width)), 1.0)
        left = left if alpha == 1 else op.Mul(left, alpha)
    return op.Max(x, left) if 0 <= alpha <= width else op.Add(op.Max(x, 0.0), left)


def step(op: Builder, x: ir.Value, threshold: float) -> ir.Value:
    """x above a positive threshold, else 0, and NaN for NaN, which ThresholdedRelu would drop.

    The gain is a power of two that takes the next float32 above the threshold to 1 or more, so
    the gate is exactly 0 or 1. All three ops stay in the blocked layout.
    """
    gain, positive = 1 / float(np.spacing(np.float32(threshold))), op.Relu(x)
    return op.Mul(positive, op.HardSigmoid(positive, alpha=gain, beta=-gain * threshold))


def blocked_leak(op: Builder, x: ir.Value, slope: Any) -> ir.Value | None:
    """A leaky ReLU from ops that stay in the blocked layout, if x is in it."""
    slope = np.asarray(slope, "float32")
    # Large slopes would cancel here.
    if not follows_convolution(x) or np.abs(slope).max() > 2:
        return None
    if takes_a_scale(x) and slope.max() <= 0.9:  # One of the two products then folds.
        z = op.Mul(x, 1 - slope)
        return op.Add(op.Relu(z), op.Mul(z, slope / (1 - slope)))
    return op.Add(op.Mul(x, slope), op.Mul(op.Relu(x), 1 - slope))


def _fast_softplus(op: Builder, x: ir.Value) -> ir.Value:
    # log(1 + e^−|x|) = 2·atanh(1/2u) with u = e^|x| + ½. This is its continued fraction, cut at
    # three terms, with 1, 1/12 and 1/15 refitted for a relative error of 1.2e-6.
    u = op.Add(op.Exp(op.Abs(x)), 0.5)
    denominator = op.Sub(u, op.Div(0.08328877, op.Sub(u, op.Div(0.06972703, u))))
    # Relu would run in the blocked layout, and need a reorder of its own.
    return op.Add(op.Max(x, 0.0), op.Div(1.0000012, denominator))


def _fast_mish(op: Builder, x: ir.Value) -> ir.Value:
    # tanh(log(1 + e)) = 1/(1 + 2/n) with n = e(e + 2), which is right when n is 0 or overflows.
    e = op.Exp(x)
    return op.Div(x, op.Add(op.Div(2.0, op.Mul(e, op.Add(e, 2.0))), 1.0))


def _xielu(
    op: Builder, x: ir.Value, p: float, n: float, beta: float, cpu: bool = False
) -> ir.Value:
    unit = max(n, 1.0)  # Taken out of the sum, so that no term overflows before the result does.
    right = op.Mul(x, op.Add(op.Mul(op.Max(x, 0.0) if cpu else op.Relu(x), p / unit), beta / unit))
    # The 1 comes off first. As a shift of the sum, it would round small results away.
    low = op.Min(x, 0.0) if cpu else x
    bend = op.Sub(op.Sub(op.Exp(low), 1.0) if cpu else op.Elu(x), low)
    y = op.Add(right, bend if n >= 1 else op.Mul(bend, n))
    return y if n <= 1 else op.Mul(y, n)


def _square(op: Builder, x: ir.Value) -> ir.Value:
    return op.Mul(x, x)


# kind: (first opset, form), newest first. onnxruntime 1.32 runs Swish in opset 24 only.
_PORTABLE: dict[str, list[tuple[int, Form]]] = {
    "relu": [(0, lambda op, x: op.Relu(x))],
    "leaky_relu": [(0, lambda op, x, slope: op.LeakyRelu(x, alpha=slope))],
    "thresholded_relu": [(0, lambda op, x, threshold: op.ThresholdedRelu(x, alpha=threshold))],
    "elu": [(0, lambda op, x, alpha: op.Elu(x, alpha=alpha))],
    "celu": [(0, lambda op, x, alpha: op.Celu(x, alpha=alpha))],
    "softplus": [(0, lambda op, x: op.Softplus(x))],
    "silu": [(25, _silu), (24, lambda op, x: op.Swish(x)), (0, _silu)],
    "swish": [(25, _swish), (24, lambda op, x, beta: op.Swish(x, alpha=beta)), (0, _swish)],
    "flatten_t_swish": [(0, lambda op, x: _silu(op, op.Relu(x)))],
    "dsilu": [(0, _dsilu)],
    "gelu": [(20, lambda op, x: op.Gelu(x)), (0, _gelu_from_erf)],
    "gelu_tanh": [(20, lambda op, x: op.Gelu(x, approximate="tanh")), (0, _gelu_from_tanh)],
    "mish": [(18, lambda op, x: op.Mish(x)), (0, lambda op, x: op.Mul(x, op.Tanh(op.Softplus(x))))],
    "hard_swish": [(0, lambda op, x: op.HardSwish(x))],
    "hard_sigmoid": [(0, lambda op, x: op.HardSigmoid(x, alpha=1 / 6, beta=0.5))],
    "squared_relu": [(0, lambda op, x: _square(op, op.Relu(x)))],
    "xielu": [(0, _xielu)],
}

_CPU: dict[str, Form] = {
    "softplus": _fast_softplus,
    "mish": _fast_mish,
    "silu": _silu,
    "swish": _swish,
    "xielu": functools.partial(_xielu, cpu=True),
}


def emit(op: Builder, x: ir.Value, found: Activation, cpu: bool) -> ir.Value | None:
    """The activation's best form, or None if it has no better one than a Where."""
    kind, parameters, scale = found.kind, found.parameters, found.scale
    if kind == "trec" and not (cpu and 1e-20 < parameters[0] < 1e20):
        return None
    if kind == "squared_relu" and abs(scale) != 1:
        # Scaling first, since the square alone can overflow where the scaled square fits.
        x, scale = op.Mul(x, math.sqrt(abs(scale))), math.copysign(1, scale)
    if kind == "swish" and cpu and takes_a_scale(x):
        # onnxruntime has a far quicker kernel for beta = 1, and both factors will fold away.
        (beta,), parameters = parameters, ()
        kind, x, scale = "silu", op.Mul(x, beta), scale / beta
    if found.guarded:
        y = (_silu if kind == "flatten_t_swish" else _square)(op, op.ThresholdedRelu(x, alpha=0.0))
    elif kind == "elu" and scale != 1 and not cpu:
        y, scale = op.Selu(x, alpha=parameters[0], gamma=scale), 1
    elif kind in ("elu", "celu") and cpu:
        y = _exponential(
            op, x, parameters[0], parameters[0] if kind == "celu" else 1, found.accurate
        )
    elif kind == "trec":
        y = step(op, x, *parameters)
    elif kind == "leaky_relu" and cpu and takes_a_scale(x) and 0 < parameters[0] <= 0.9:
        y = blocked_leak(op, x, *parameters) or op.LeakyRelu(x, alpha=parameters[0])
    else:
        portable = next(form for first, form in _PORTABLE[kind] if op.opset >= first)
        y = (_CPU.get(kind, portable) if cpu else portable)(op, x, *parameters)
    y = y if scale == 1 else op.Mul(y, scale)
    return y if found.shift == 0 else op.Add(y, found.shift)
