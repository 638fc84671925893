"""Each activation as ONNX nodes: the standard op, and the form that is fastest on the CPU.

A form gives the bare activation. `emit` adds the scale and shift, which the folding pass then
moves into a neighbour where it can.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from .graphs import Builder
from .layout import takes_a_scale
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
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0))


def _gelu_from_tanh(op: Builder, x: ir.Value) -> ir.Value:
    gain = math.sqrt(2 / math.pi)
    inner = op.Mul(x, op.Add(op.Mul(op.Mul(x, x), gain * 0.044715), gain))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))


def _fast_elu(op: Builder, x: ir.Value, alpha: float) -> ir.Value:
    left = op.Sub(op.Exp(op.Min(x, 0.0)), 1.0)
    left = left if alpha == 1 else op.Mul(left, alpha)
    return op.Max(x, left) if 0 <= alpha <= 1 else op.Add(op.Max(x, 0.0), left)


def _accurate_celu(op: Builder, x: ir.Value, alpha: float) -> ir.Value:
    # Keras's CELU keeps its relative accuracy near 0. So does eᵘ − 1 = 2t/(1 − t), t = tanh(u/2).
    t = op.Tanh(op.Mul(op.Min(x, 0.0), 0.5 / alpha))
    return op.Max(x, op.Div(op.Mul(t, 2 * alpha), op.Sub(1.0, t)))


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
}

_CPU: dict[str, Form] = {
    "elu": _fast_elu,
    "celu": _accurate_celu,
    "softplus": _fast_softplus,
    "mish": _fast_mish,
    "silu": _silu,
    "swish": _swish,
}


def emit(op: Builder, x: ir.Value, found: Activation, opset: int, cpu: bool) -> ir.Value:
    kind, parameters, scale = found.kind, found.parameters, found.scale
    if kind == "squared_relu" and abs(scale) != 1:
        # Scaling first, since the square alone can overflow where the scaled square fits.
        x, scale = op.Mul(x, math.sqrt(abs(scale))), math.copysign(1, scale)
    if kind == "swish" and cpu and takes_a_scale(x):
        # onnxruntime has a far quicker kernel for beta = 1, and both factors will fold away.
        (beta,), parameters = parameters, ()
        kind, x, scale = "silu", op.Mul(x, beta), scale / beta
    if kind == "elu" and scale != 1 and not cpu:
        y, scale = op.Selu(x, alpha=parameters[0], gamma=scale), 1
    else:
        portable = next(form for first, form in _PORTABLE[kind] if opset >= first)
        y = (_CPU.get(kind, portable) if cpu else portable)(op, x, *parameters)
    y = y if scale == 1 else op.Mul(y, scale)
    return y if found.shift == 0 else op.Add(y, found.shift)
