"""The activations as pure functions, with the same defaults as the layers.

s is the logistic sigmoid. The formulas avoid Erfc, Expm1, Log1p and any `where` whose unused
branch can overflow, so that Keras's own ONNX export gets them right too.
"""

import math
import numbers
from typing import Any

import keras
import numpy as np
from keras import ops

from . import arguments as check
from .tensors import Tensor, activation, dtype_of, like

# These give StarReLU zero mean and unit variance on a standard normal input.
STAR_SCALE = 1 / math.sqrt(1.25)
STAR_BIAS = -0.5 / math.sqrt(1.25)
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_XIELU_START = 0.8


@activation(widen=False)
def relu(x: Tensor) -> Tensor:
    """max(0, x). The gradient at 0 is 0."""
    return ops.relu(x)


@activation(widen=True)
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x if x > 0, else negative_slope·x. The gradient at 0 is the slope."""
    slope = check.finite("negative_slope", negative_slope)
    # The native op holds its slope in float32, and JAX's takes the other side at 0.
    if keras.backend.backend() == "tensorflow" and dtype_of(x) == "float32":
        return ops.leaky_relu(x, negative_slope=slope)
    return _scale_left(x, x, like(slope, x))


@activation(widen=True)
def rrelu(
    x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, seed: Any = None
) -> Tensor:
    """A leaky ReLU with a slope per element from U(lower, upper) in training, else their mean.

    `seed` is an integer, for the same slopes on each call, or a `keras.random.SeedGenerator`.
    """
    lower, upper = check.slope_range(lower, upper)
    if not training:
        return leaky_relu(x, (lower + upper) / 2)
    slopes = keras.random.uniform(ops.shape(x), lower, upper, dtype=dtype_of(x), seed=seed)
    return _scale_left(x, x, slopes)


@activation(widen=False)
def trec(
    x: Tensor, threshold: float = 1.0, keep_threshold: bool = False, training: bool = False
) -> Tensor:
    """x if x > threshold, else 0, in training or with `keep_threshold`; otherwise ReLU."""
    threshold = check.finite("threshold", threshold)
    if check.flag("keep_threshold", keep_threshold) or training:
        return _zero_up_to(x, like(threshold, x))
    return ops.relu(x)


@activation(widen=True)
def softplus(x: Tensor) -> Tensor:
    """log(1 + eˣ)."""
    if dtype_of(x) == "float64":
        return -ops.log_sigmoid(-x)  # PyTorch's softplus returns x from 20 on, 2e-9 too low.
    return ops.softplus(x)


@activation(widen=True)
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x if x > 0, else alpha·(eˣ − 1). The gradient at 0 is alpha."""
    alpha = check.finite("alpha", alpha)
    return ops.elu(x) if alpha == 1 else _scale_left(ops.elu(x), x, like(alpha, x))


@activation(widen=True)
def silu(x: Tensor) -> Tensor:
    """x·s(x)."""
    return ops.silu(x)


@activation(widen=True)
def dsilu(x: Tensor) -> Tensor:
    """s(x)·(1 + x·(1 − s(x))), the derivative of SiLU."""
    return ops.sigmoid(x) * (1 + x * ops.sigmoid(-x))


@activation(widen=True)
def eswish(x: Tensor, beta: float = 1.25) -> Tensor:
    """beta·x·s(x)."""
    beta = check.finite("beta", beta)
    # The ReLU stops TensorFlow's optimizer from multiplying beta·x first, which can overflow.
    y = x * ops.relu(ops.sigmoid(x) * like(abs(beta), x))
    return y if beta >= 0 else -y


@activation(widen=True)
def flatten_t_swish(x: Tensor, threshold: float = -0.2) -> Tensor:
    """x·s(x) + threshold if x ≥ 0, else threshold. The gradient at 0 is 0."""
    return ops.silu(ops.relu(x)) + like(check.finite("threshold", threshold), x)


@activation(widen=True)
def gelu(x: Tensor, approximate: str | bool = "none") -> Tensor:
    """x·½(1 + erf(x/√2)), or its "tanh" or "sigmoid" approximation."""
    form = check.gelu_form(approximate)
    if form == "none":
        return x * (0.5 + 0.5 * ops.erf(x * like(math.sqrt(0.5), x)))
    if form == "sigmoid":
        return x * ops.sigmoid(like(1.702, x) * x)
    gain, cubic = (like(c * math.sqrt(2 / math.pi), x) for c in (1, 0.044715))
    # The cheapest cap there is keeps 0·inf out of the gradient. The gate is saturated before it.
    return x * (0.5 + 0.5 * _tanh(x * (gain + ops.relu6(x * x * cubic))))


@activation(widen=True)
def mish(x: Tensor) -> Tensor:
    """x·tanh(softplus(x))."""
    return x * _tanh(ops.softplus(x))


@activation(widen=True)
def hard_swish(x: Tensor) -> Tensor:
    """x·clip(x + 3, 0, 6)/6. The gradient is −0.5 at −3 and 1 at 3, both from the right."""
    # Plain x + 3 rounds the last number below 3 onto the kink, and gives it the wrong gradient.
    almost_one = like(1 - float(np.finfo(dtype_of(x)).epsneg), x)
    return x * (ops.relu6(x * almost_one + 3) * like(1 / 6, x))


@activation(widen=True)
def squared_relu(x: Tensor) -> Tensor:
    """max(0, x)²."""
    positive = ops.relu(x)
    return positive * positive


@activation(widen=True)
def prelu(x: Tensor, alpha: Tensor = 0.25) -> Tensor:
    """x if x > 0, else alpha·x, where alpha broadcasts against x. The gradient at 0 is alpha."""
    positive = ops.relu(x)
    return positive + _parameter("alpha", alpha, x) * (x - positive)


@activation(widen=True)
def swish(x: Tensor, beta: Tensor = 1.0) -> Tensor:
    """x·s(beta·x), where beta broadcasts against x."""
    return x * ops.sigmoid(_parameter("beta", beta, x) * x)


@activation(widen=True)
def star_relu(x: Tensor, scale: Tensor = STAR_SCALE, bias: Tensor = STAR_BIAS) -> Tensor:
    """scale·max(0, x)² + bias, where scale and bias broadcast against x."""
    positive = ops.relu(x)
    # The square alone can overflow where the scaled square fits.
    return _parameter("scale", scale, x) * positive * positive + _parameter("bias", bias, x)


@activation(widen=False)
def jump_relu(x: Tensor, threshold: Tensor = 0.001, bandwidth: float = 0.001) -> Tensor:
    """x if x > threshold, else 0, where the threshold broadcasts against x.

    The gradient for the threshold θ is the estimator −(θ/ε)·rect((x − θ)/ε), with ε the
    `bandwidth`: −θ/ε where x is within ε/2 of θ, and 0 elsewhere.
    """
    bandwidth = check.positive("bandwidth", bandwidth)
    wide = "float64" if dtype_of(x) == "float64" else "float32"
    theta = _parameter("threshold", threshold, ops.zeros((), wide))
    shape = (1,) * (len(x.shape) - len(theta.shape)) + tuple(theta.shape)
    shared_axes = [axis for axis, size in enumerate(shape) if size == 1]

    @ops.custom_gradient
    def jump(x: Tensor, theta: Tensor) -> tuple[Tensor, Any]:
        def gradient(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor]:
            upstream = args[0] if upstream is None else upstream  # Only PyTorch names it.
            near = ops.abs(like(x, theta) - theta) < bandwidth / 2
            pull = like(upstream, theta) * like(near, theta)
            pull = ops.sum(pull, axis=shared_axes) if shared_axes else pull
            for_theta = ops.reshape(pull, theta.shape) * theta * (-1 / bandwidth)
            return upstream * like(x > like(theta, x), x), for_theta

        return _zero_up_to(x, like(theta, x)), gradient

    return jump(x, theta)


@activation(widen=False)
def relu6(x: Tensor) -> Tensor:
    """min(max(0, x), 6). The gradient is 0 at both kinks."""
    return ops.relu6(x)


@activation(widen=True)
def selu(x: Tensor) -> Tensor:
    """1.0507·ELU(x) with an alpha of 1.6733. The gradient at 0 is their product."""
    left = like(_SELU_SCALE * _SELU_ALPHA, x)
    return ops.elu(x) * ops.where(x > 0, like(_SELU_SCALE, x), left)


@activation(widen=True)
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x if x > 0, else alpha·(e^(x/alpha) − 1), for a positive alpha."""
    alpha = check.positive("alpha", alpha)
    if alpha == 1:
        return ops.elu(x)
    width = ops.where(x > 0, like(1.0, x), like(alpha, x))
    return ops.elu(x / width) * width


@activation(widen=True)
def xielu(x: Tensor, alpha_p: Tensor = None, alpha_n: Tensor = None, beta: float = 0.5) -> Tensor:
    """p·x² + beta·x if x > 0, else n·(eˣ − 1 − x) + beta·x.

    p is softplus(alpha_p), and n is beta + softplus(alpha_n). Both are 0.8 by default.
    """
    beta = check.finite("beta", beta)
    alpha_p = xielu_start(0) if alpha_p is None else alpha_p
    alpha_n = xielu_start(beta) if alpha_n is None else alpha_n
    p, rest = (
        softplus(_parameter(*pair, x)) for pair in (("alpha_p", alpha_p), ("alpha_n", alpha_n))
    )
    positive, slope = ops.relu(x), like(beta, x)
    negative = x - positive
    return positive * (p * positive + slope) + (
        (rest + slope) * ops.elu(negative) - rest * negative
    )


def xielu_start(beta: float) -> float:
    """The stored weight for which beta + softplus(weight) is 0.8."""
    if beta >= _XIELU_START:
        raise ValueError(
            f"xIELU's n starts at {_XIELU_START} and stays above `beta`, so beta must be lower, or "
            f"alpha_n needs a value of its own. Received: beta={beta!r}"
        )
    return math.log(math.expm1(_XIELU_START - beta))


def _parameter(name: str, value: Tensor, x: Tensor) -> Tensor:
    return like(check.finite(name, value) if isinstance(value, numbers.Real | str) else value, x)


def _tanh(x: Tensor) -> Tensor:
    if keras.backend.backend() == "jax" and dtype_of(x) == "float64":
        return 2 * ops.sigmoid(2 * x) - 1  # JAX's own is too coarse near 1 for the gradient.
    return ops.tanh(x)


def _scale_left(y: Tensor, x: Tensor, factor: Tensor) -> Tensor:
    """y where x > 0, else factor·y."""
    return y * ops.where(x > 0, like(1.0, x), factor)


def _zero_up_to(x: Tensor, threshold: Tensor) -> Tensor:
    # Asking for the zero side lets NaN through.
    return ops.where(x <= threshold, like(0.0, x), x)
