"""The activations from their papers' formulas, in mpmath. Imports nothing under test.

`ROWS` has one row per activation: its value and its derivative, as documented at a kink.
"""

import functools
import hashlib
import os
from collections import namedtuple
from pathlib import Path

import ml_dtypes
import mpmath as mp
import numpy as np

mp.mp.dps = 30

SELU_ALPHA = mp.mpf("1.6732632423543772848170429916717")

Row = namedtuple("Row", "value derivative")

# dtype: (rtol, atol)
CONTRACT = {
    "float64": (2e-15, 2e-14),
    "float32": (1e-6, 5e-6),
    "float16": (1e-3, 5e-6),
    "bfloat16": (8e-3, 5e-6),
}


def s(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def dsilu(x):
    return s(x) * (1 + x * s(-x))


def leaky(slope):
    return Row(lambda x: x if x > 0 else slope * x, lambda x: 1 if x > 0 else slope)


def jump(threshold):
    return Row(lambda x: x if x > threshold else 0, lambda x: int(x > threshold))


def swish(beta):
    return Row(lambda x: x * s(beta * x), lambda x: dsilu(beta * x))


def elu(alpha):
    return Row(
        lambda x: x if x > 0 else alpha * mp.expm1(x),
        lambda x: 1 if x > 0 else alpha * mp.exp(x),
    )


def star(scale, bias):
    return Row(lambda x: scale * max(x, 0) ** 2 + bias, lambda x: 2 * scale * max(x, 0))


def selu():
    scale, plain = mp.mpf("1.0507009873554804934193349852946"), elu(SELU_ALPHA)
    return Row(lambda x: scale * plain.value(x), lambda x: scale * plain.derivative(x))


def celu(alpha):
    return Row(
        lambda x: x if x > 0 else alpha * mp.expm1(x / alpha),
        lambda x: 1 if x > 0 else mp.exp(x / alpha),
    )


def xielu(p, n, beta):
    return Row(
        lambda x: (p * x**2 if x > 0 else n * (mp.expm1(x) - x)) + beta * x,
        lambda x: (2 * p * x if x > 0 else n * mp.expm1(x)) + beta,
    )


def apl(a, b):
    hinges = list(zip(a, b, strict=True))
    return Row(
        lambda x: max(x, 0) + sum(a * max(b - x, 0) for a, b in hinges),
        lambda x: int(x > 0) - sum(a for a, b in hinges if x < b),
    )


def mixture(shares, rows):
    parts = list(zip(shares, rows, strict=True))
    return Row(
        lambda x: sum(share * row.value(x) for share, row in parts),
        lambda x: sum(share * row.derivative(x) for share, row in parts),
    )


def gelu_tanh():
    a, b = mp.sqrt(2 / mp.pi), mp.mpf("0.044715")

    def t(x):
        return mp.tanh(a * (x + b * x**3))

    return Row(
        lambda x: x * (1 + t(x)) / 2,
        lambda x: (1 + t(x)) / 2 + x * (1 - t(x) ** 2) * a * (1 + 3 * b * x**2) / 2,
    )


ROWS = {
    "relu": leaky(0),
    "leaky_relu": leaky(mp.mpf("0.01")),
    "rrelu": leaky(mp.mpf(11) / 48),
    "trec": leaky(0),
    "softplus": Row(softplus, s),
    "elu": elu(1),
    "silu": swish(1),
    "dsilu": Row(dsilu, lambda x: s(x) * s(-x) * (2 + x * (s(-x) - s(x)))),
    "eswish": Row(lambda x: 1.25 * x * s(x), lambda x: 1.25 * dsilu(x)),
    "flatten_t_swish": Row(
        lambda x: (x * s(x) if x >= 0 else 0) - mp.mpf("0.2"),
        lambda x: dsilu(x) if x > 0 else 0,
    ),
    "gelu": Row(lambda x: x * mp.ncdf(x), lambda x: mp.ncdf(x) + x * mp.npdf(x)),
    "gelu_tanh": gelu_tanh(),
    "gelu_sigmoid": swish(mp.mpf("1.702")),
    "prelu": leaky(0.25),
    "swish": swish(1),
    "squared_relu": star(1, 0),
    "star_relu": star(1 / mp.sqrt(1.25), -0.5 / mp.sqrt(1.25)),
    "jump_relu": jump(0.001),
    "mish": Row(
        lambda x: x * mp.tanh(softplus(x)),
        lambda x: mp.tanh(softplus(x)) + x * s(x) * mp.sech(softplus(x)) ** 2,
    ),
    "hard_swish": Row(
        lambda x: x * min(max(x + 3, 0), 6) / 6,
        lambda x: 0 if x < -3 else 1 if x >= 3 else (2 * x + 3) / 6,
    ),
    "relu6": Row(lambda x: min(max(x, 0), 6), lambda x: int(0 < x < 6)),
    "selu": selu(),
    "celu": celu(1),
    "xielu": xielu(mp.mpf("0.8"), mp.mpf("0.8"), 0.5),
    "apl": leaky(0),
}
GATED = {"SwiGLU": ROWS["silu"], "GEGLU": ROWS["gelu"], "ReGLU": ROWS["relu"]}


def evaluate(formula, x):
    x = np.asarray(x, "float64")
    return np.reshape([float(formula(mp.mpf(value))) for value in x.flat], x.shape)


@functools.cache
def points(dtype):
    """Every finite value of a half type; for the others a dense middle, the kinks and both ends."""
    if dtype in ("float16", "bfloat16"):
        x = np.arange(2**16, dtype="uint16").view(getattr(ml_dtypes, dtype, dtype))
        return x[np.isfinite(x.astype("float32"))]
    far = np.append(np.geomspace(1e-30, 3e38, 300), [2e19, 1.9e19, np.finfo("float32").max])
    middle = np.random.default_rng(0).uniform(-40, 40, 1500)
    kinks = np.array([-3, 0.001, 1, 3, 6], dtype)
    beside = [np.nextafter(kinks, -np.inf), kinks, np.nextafter(kinks, np.inf)]
    return np.concatenate([far, -far, middle, middle / 8, [0], *beside]).astype(dtype)


@functools.cache
def truth(name, dtype):
    """The values and derivatives of an activation at `points(dtype)`."""
    x = points(dtype).astype("float64")
    row = ROWS[name]
    if name == "jump_relu":  # A threshold is compared in the tensor's dtype.
        row = jump(float(np.array(0.001, points(dtype).dtype)))
    # A half type has 65,000 points, which each backend's tests would work out again.
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]
    file = Path(__file__).parents[1] / ".pytest_cache" / f"truth-{digest}" / f"{name}-{dtype}.npy"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}.npy")
        np.save(draft, [evaluate(row.value, x), evaluate(row.derivative, x)])
        draft.replace(file)
    return np.load(file)


def assert_meets_contract(actual, expected, dtype, x):
    rtol, atol = CONTRACT[dtype]
    fits = np.abs(expected) <= float(ml_dtypes.finfo(dtype).max)
    error = np.abs(np.asarray(actual).astype("float64") - expected)
    bad = fits & ~(error <= atol + rtol * np.abs(expected))
    assert not bad.any(), f"x={x[bad][:5]}: got {np.asarray(actual)[bad][:5]}, {expected[bad][:5]}"


def top_k(x, k, axis=-1):
    places = np.argsort(np.argsort(-x, axis, kind="stable"), axis, kind="stable")
    return np.where((places < k) & (x > 0), x, 0)
