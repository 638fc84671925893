"""Each conversion on the inputs where TensorFlow and ONNX are apt to part, which no check made."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from exporting import Step, around, assert_agrees, normal
from keras_rectifiers_export import to_onnx

NAN, INF = np.nan, np.inf
REALS = np.float32([[0, -0.5, 0.5, 1.5, -2.5, 1, -1, 7, 1e-15, -3e-7, 1e9, -1e9, NAN, INF, -INF]])
ROWS = np.float32([[NAN, 1, 2, 2], [1, NAN, -3, -3], [-INF] * 4, [0, 0, 0, 0], [5, INF, 5, -1]])
MATRICES, IMAGES = normal(2, 4, 5), normal(2, 6, 6, 4)


def pairs(values, dtype, others=None):
    both = np.array(list(itertools.product(values, others or values)), dtype)
    return both[:, :1].copy(), both[:, 1:].copy()


def whole(dtype):
    limits = np.iinfo(dtype)
    values = [limits.min + 1, -(2**31) - 9, -8, -7, -1, 0, 1, 7, 8, 100, 2**31 + 5, limits.max]
    return [n for n in values if limits.min <= n <= limits.max]


def check(function, *inputs, path, free=(), opset=20, **tolerances):
    model = around(Step(function), *inputs, free=free)
    # The check gets plain values, so that only the conversion can be right about the others.
    plain = [np.ones_like(x) for x in inputs]
    to_onnx(model, path, plain, opset=opset)
    assert_agrees(path, model, *inputs, **({"atol": 0} | tolerances))


UNARY = (
    "abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cosh erf exp exp2 expm1 floor "
    "isfinite isinf isnan isneginf log log10 log1p log2 nan_to_num negative reciprocal relu relu6 "
    "round rsqrt sigmoid sign sinh softplus softsign sqrt square tanh trunc"
)


def test_unary_ops(path):
    check(lambda x: [getattr(ops, name)(x) for name in UNARY.split()], REALS, path=path)


@pytest.mark.parametrize(
    "name",
    [
        "arctan2",
        "divide_no_nan",
        "floor_divide",
        "fmod",
        "heaviside",
        "hypot",
        "isclose",
        "maximum",
        "minimum",
        "mod",
        "power",
    ],
)
def test_binary_ops(name, path):
    if not hasattr(ops, name):
        pytest.skip("this Keras doesn't have it")
    values = [0, -0.5, 3, -7, 24, 1e9, -1e9, 0.1, NAN, INF]
    check(getattr(ops, name), *pairs(values, "float32"), path=path)


def test_the_sign_of_zero(path):
    x = np.float32([[0.0, -0.0, 1, -1, INF, -INF]])
    check(
        lambda x: [ops.signbit(x), ops.argmax(x[:, :2], 1), ops.argmin(x[:, :2], 1)], x, path=path
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_integer_arithmetic(dtype, path):
    names = [
        "add",
        "subtract",
        "multiply",
        "floor_divide",
        "mod",
        "maximum",
        "minimum",
        "less",
        "equal",
        "bitwise_xor",
    ]

    def function(x, y):
        results = [getattr(ops, name)(x, y) for name in names]
        return [
            *results,
            ops.where(x > y, x, y),
            ops.clip(x, 1, 7),
            *(f(ops.tile(ops.hstack([x, y]), (1, 8)), 1) for f in (ops.max, ops.min)),
            ops.abs(x),
            ops.sign(x) if dtype != "uint8" else x,
        ]

    check(function, *pairs(whole(dtype), dtype, [n for n in whole(dtype) if n]), path=path)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_shifts(dtype, path):
    inputs = pairs(whole(dtype), dtype, [0, 1, 7, 31, 63, 70])
    check(lambda x, n: [ops.left_shift(x, n), ops.right_shift(x, n)], *inputs, path=path)


def test_integers_keep_every_digit(path):
    x = np.int64([[2**60 + 1, 2, 3], [-(2**53) - 1, 7, 1]])
    check(
        lambda x: [tf.reduce_sum(x, 1), ops.cumsum(x, 1), tf.reduce_prod(x, 1), ops.argmax(x, 1)],
        x,
        path=path,
    )
    check(lambda x: [tf.pow(x, 3), tf.reduce_mean(x, 1)], np.int64([[2**20 + 1, -7, 0]]), path=path)


@pytest.mark.parametrize("opset", [17, 20])
def test_reductions_with_nan_and_ties(opset, path):
    names = ["max", "min", "argmax", "argmin", "sum", "prod", "cumsum", "cumprod", "any", "all"]
    check(lambda x: [getattr(ops, name)(x, axis=1) for name in names], ROWS, path=path, opset=opset)


def test_ranking_keeps_ties_in_order(path):
    x = np.float32([[1, 3, 3, 1, 3, 0], [0, 0, 0, 0, 0, 0]])
    check(lambda x: [*ops.top_k(x, 4), ops.argsort(x), ops.sort(x)], x, path=path)


@pytest.mark.parametrize(("exclusive", "reverse"), [(True, False), (False, True), (True, True)])
def test_running_sums_and_products(exclusive, reverse, path):
    functions = (tf.cumsum, tf.math.cumprod)
    check(
        lambda x: [f(x, 1, exclusive, reverse) for f in functions],
        MATRICES,
        path=path,
        free=[1],
        atol=1e-6,
    )


def test_indices_out_of_range(path):
    ids = np.int32([[-1, 0, 4, 5, -6, 99]])
    check(
        lambda i: [ops.one_hot(i, 5), ops.one_hot(i, 5, 1, "bool"), ops.multi_hot(i, 5)],
        ids,
        path=path,
    )
    check(lambda i: ops.take(np.float32([3, 1, 4, 1, 5]), i), np.int32([[-5, -1, 0, 4]]), path=path)
    check(
        lambda i: tf.math.bincount(i, None, 5, 5, axis=-1), np.int32([[0, 4, 4, 5, 9]]), path=path
    )


def test_values_on_a_boundary(path):
    bins = np.float32([-1, 0.1, 0.1, 7])
    x = np.float32([[-1, 0.1, np.nextafter(bins[1], -1), 7, 8, -INF, INF, NAN]])
    sides = ("left", "right")
    check(
        lambda x: [ops.digitize(x, bins), *(ops.searchsorted(bins, x, s) for s in sides)],
        x,
        path=path,
    )


def test_slices_as_python_reads_them(path):
    bounds = (None, -9, -2, 0, 2, 9)
    cuts = [slice(*parts) for parts in itertools.product(bounds, bounds, (1, 2, -1, -2))]
    x = normal(2, 5)
    check(lambda x: ops.concatenate([x[:, cut] for cut in cuts], 1), x, path=path, free=[1])
    check(
        lambda x: [x[..., -1], x[:, None, 1, ..., None], x[:, ops.shape(x)[1] // 2]],
        IMAGES,
        path=path,
        free=[1],
    )


ON_TENSORS = {
    "take_along_axis": lambda x: ops.take_along_axis(x, ops.argsort(x, 2)[:, :, :2], 2),
    "gather_by_batch": lambda x: tf.gather(x, ops.argsort(x[:, 0], 1)[:, :2], axis=2, batch_dims=1),
    "roll": lambda x: ops.roll(x, (7, -1), (1, 2)),
    "reflect": lambda x: ops.pad(x, ((0, 0), (3, 1), (0, 4)), "reflect"),
    "symmetric": lambda x: ops.pad(x, ((0, 0), (4, 1), (0, 5)), "symmetric"),
    "padded_flags": lambda x: ops.pad(x > 0, ((0, 0), (1, 1), (0, 1)), constant_values=True),
    "triangles": lambda x: [ops.tril(x, -1), ops.triu(x, 2), tf.linalg.band_part(x, 1, -1)],
    "diagonals": lambda x: [tf.linalg.diag_part(x, k=k) for k in (-1, 0, 2)],
    "from_diagonal": lambda x: [tf.linalg.diag(x, k=k) for k in (-1, 0, 2)],
    "trace": lambda x: ops.trace(x, 1, 1, 2),
    "repeat": lambda x: [ops.repeat(x, 3, 1), ops.tile(x, (1, 2, 2))],
    "split": lambda x: [
        *ops.split(x, [1, 3], 2),
        *tf.split(x, [1, -1], 1),
        *ops.unstack(x, axis=2),
    ],
    "range": lambda x: x[:, :, :1] + ops.arange(0.1, 3.0, 0.01),
    "update": lambda x: ops.slice_update(x, (0, 1, 9), x[:, :2, :2] + 1),
    "slice": lambda x: ops.slice(x, (0, 1, 2), (ops.shape(x)[0], 2, 3)),
    "scatter": lambda x: ops.scatter([[0], [0], [2]], x[0, :3], (3, 5)),
    "segments": lambda x: [
        f(x[0, :4], ops.array([0, 0, 3, -1]), 5) for f in (ops.segment_sum, ops.segment_max)
    ],
    "cond": lambda x: ops.cond(ops.sum(x) > 0, lambda: x + 1, lambda: x[:, :1]),
    "switch": lambda x: ops.switch(ops.argmax(x[0, 0]), [ops.sin, ops.abs, ops.exp], x),
    "while": lambda x: ops.while_loop(
        lambda y: ops.max(y) < 50, lambda y: (ops.abs(y) * 2 + 1,), (x,)
    )[0],
    "scan": lambda x: ops.scan(lambda c, y: (c + y, c * y), x[0], x)[1],
    "map": lambda x: ops.map(ops.softmax, x),
    "moments": lambda x: [*ops.moments(x, [1]), ops.logsumexp(x, 1), ops.median(x, 1)],
    "products": lambda x: [ops.matmul(x, ops.swapaxes(x, 1, 2)), ops.dot(x, x[0, 0])],
}
EQUATIONS = [
    "bij,bkj->bik",
    "bij,bkj->bki",
    "bij,bij->b",
    "bij,ckj->bcik",
    "...j,...j->...",
    "bij,bkl->bjl",
    "bij,aij->iab",
]
ON_TENSORS |= {f"einsum {e}": lambda x, e=e: tf.einsum(e, x, x + 1) for e in EQUATIONS}


@pytest.mark.sweep
@pytest.mark.parametrize("name", ON_TENSORS)
def test_ops_on_tensors_of_any_length(name, path):
    check(ON_TENSORS[name], MATRICES, path=path, free=[1], atol=2e-6)


@pytest.mark.sweep
@pytest.mark.parametrize("length", [8, 9, 400, 1031, 2048])
@pytest.mark.parametrize("free", [(), (1,)])
def test_fourier_transforms(length, free, path):
    def function(x):
        spectrum = ops.rfft(x) if not free else ops.rfft(x, length + 3)
        return [*spectrum, *ops.fft((x, x * x)), ops.irfft(spectrum, length), *ops.rfft(x, 6)]

    check(function, normal(2, length), path=path, free=free, atol=3e-6)


def test_transforms_whose_length_is_the_inputs(path):
    def function(x):
        return [*ops.rfft(x), *ops.fft2((x, -x)), *ops.ifft2((x, x)), *ops.stft(x, 4, 2, 8)]

    model = around(Step(function), MATRICES, free=[1, 2])
    to_onnx(model, path)
    for x in (normal(1, 3, 11), normal(2, 7, 50)):
        assert_agrees(path, model, x, atol=3e-6)
