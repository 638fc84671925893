import keras
import ml_dtypes
import mpmath as mp
import numpy as np
import pytest
from keras import ops

import keras_rectifiers as kr
import reference
from backends import BACKEND, MODES, value_and_gradients
from reference import CONTRACT, GATED, ROWS, assert_meets_contract, evaluate, points, truth


def layer_for(name, dtype):
    policy = f"mixed_{dtype}" if dtype.endswith("16") else dtype
    return kr.get(name, dtype=policy, **({"axis": None} if name == "jump_relu" else {}))


def test_every_public_layer_has_a_reference_row():
    public = {getattr(kr, name) for name in kr.__all__}
    layers = {c for c in public if isinstance(c, type) and issubclass(c, keras.layers.Layer)}
    assert set(kr.names()) == set(ROWS)
    gated = {kr.Gated, *(getattr(kr, name) for name in GATED)}
    tested_apart = {kr.TopK, kr.Maxout, kr.Mixture}  # In test_sparse and test_mixed.
    assert layers == {type(kr.get(name)) for name in ROWS} | gated | tested_apart


@pytest.mark.parametrize("name", ROWS)
def test_the_reference_derivative_belongs_to_the_reference_value(name):
    for x in map(mp.mpf, (-4.1, -1.3, 0.4, 2.2, 5.0)):
        assert abs(mp.diff(ROWS[name].value, x) - ROWS[name].derivative(x)) < 1e-20


@pytest.mark.parametrize(
    "dtype", [d if d == "float32" else pytest.param(d, marks=pytest.mark.slow) for d in CONTRACT]
)
@pytest.mark.parametrize("name", ROWS)
def test_values_and_gradients_meet_the_contract(name, dtype):
    x = points(dtype)
    value, derivative = truth(name, dtype)
    # Processors read a subnormal float32 as 0, which puts it on the kink.
    normal = (np.abs(x.astype("float64")) >= np.finfo("float32").tiny) | (x == 0)
    normal &= np.abs(value) <= float(ml_dtypes.finfo(dtype).max)  # The contract's own condition.
    covered = np.full(x.shape, True)
    if BACKEND == "torch" and name == "gelu_tanh":  # The documented limits of PyTorch's own ops.
        normal &= np.abs(x.astype("float64")) < 1.8e19
    if BACKEND == "torch" and name == "gelu":
        covered = x.astype("float64") < 1.7e38
    if BACKEND == "torch" and name == "hard_swish":
        covered, derivative = x.astype("float64") < 5.6e37, np.where(x == -3, 0, derivative)
    for mode in MODES:
        y, gradient = value_and_gradients(layer_for(name, dtype), x, mode=mode)
        assert_meets_contract(y[covered], value[covered], dtype, x[covered])
        assert_meets_contract(gradient[normal], derivative[normal], dtype, x[normal])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ROWS)
def test_nan_stays_nan_and_infinity_gives_the_limit_or_nan(name, mode):
    if (name, mode, BACKEND) == ("relu6", "xla", "tensorflow"):
        pytest.importorskip("tensorflow", "2.22", "XLA's own Relu6 drops NaN")
    x = np.float32([np.nan, np.inf, -np.inf])
    y, _ = value_and_gradients(layer_for(name, "float32"), x, mode=mode)
    assert np.isnan(y[0])
    with np.errstate(over="ignore"):
        limits = evaluate(ROWS[name].value, [1e60, -1e60]).astype("float32")
    assert (np.isnan(y[1:]) | np.isclose(y[1:], limits)).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", CONTRACT)
@pytest.mark.parametrize(
    ("make", "row"),
    [
        (lambda **kw: kr.TRec(0.5, keep_threshold=True, **kw), reference.jump(0.5)),
        (lambda **kw: kr.ELU(1.7, **kw), reference.elu(1.7)),
        (lambda **kw: kr.LeakyReLU(0.3, **kw), reference.leaky(0.3)),
        (lambda **kw: kr.CELU(0.375, **kw), reference.celu(0.375)),
        (
            lambda **kw: kr.XIELU(0.25, 1, -1, **kw),
            reference.xielu(reference.softplus(1), 0.25 + reference.softplus(-1), 0.25),
        ),
    ],
    ids=["trec", "elu", "leaky_relu", "celu", "xielu"],
)
def test_other_arguments(make, row, dtype, mode):
    x = np.arange(-12, 12, 0.125).astype(points(dtype).dtype)
    y, gradient = value_and_gradients(make(dtype=dtype), x, mode=mode)
    assert_meets_contract(y, evaluate(row.value, x), dtype, x)
    assert_meets_contract(gradient, evaluate(row.derivative, x), dtype, x)


@pytest.mark.parametrize("mode", MODES)
def test_softplus_is_relatively_accurate_in_its_tail(mode):
    x = np.linspace(-80, 0, 801, dtype="float32")
    y, _ = value_and_gradients(kr.Softplus(), x, mode=mode)
    np.testing.assert_allclose(y, evaluate(reference.softplus, x), rtol=1e-5)


@pytest.mark.parametrize("name", ["silu", "eswish", "gelu_tanh", "mish", "swish"])
def test_loss_scaling_does_not_overflow_the_gradient(name):
    x = np.float16([-6e4, -300, -64, 64, 300, 4e4])
    _, gradient = value_and_gradients(layer_for(name, "float16"), x, upstream=1024.0)
    np.testing.assert_allclose(gradient, 1024 * evaluate(ROWS[name].derivative, x), atol=1e-3)


def test_a_threshold_is_rounded_to_the_dtype_of_the_input():
    x = np.float16([0.3, np.nextafter(np.float16(0.3), np.float16(1))])
    y = kr.functional.trec(ops.convert_to_tensor(x, "float16"), 0.3, training=True)
    np.testing.assert_array_equal(ops.convert_to_numpy(y), [0, x[1]])


@pytest.mark.parametrize(
    ("name", "x", "y"),
    [
        ("silu", -1.27846454, -0.278464543),
        ("dsilu", 2.39935728, 1.09983932),
        ("dsilu", -2.39935728, -0.09983932),
        ("gelu", -0.751791525, -0.169971207),
    ],
)
def test_published_extremes(name, x, y):
    value, gradient = value_and_gradients(kr.get(name, dtype="float64"), np.float64([x]))
    np.testing.assert_allclose([value[0], gradient[0]], [y, 0], atol=1e-8)


@pytest.mark.skipif(BACKEND != "torch", reason="compares with torch.nn")
@pytest.mark.parametrize(
    ("name", "module", "options"),
    [
        ("relu", "ReLU", {}),
        ("leaky_relu", "LeakyReLU", {}),
        ("rrelu", "RReLU", {}),
        ("softplus", "Softplus", {}),
        ("elu", "ELU", {}),
        ("silu", "SiLU", {}),
        ("gelu", "GELU", {}),
        ("gelu_tanh", "GELU", {"approximate": "tanh"}),
        ("prelu", "PReLU", {}),
        ("mish", "Mish", {}),
        ("hard_swish", "Hardswish", {}),
        ("relu6", "ReLU6", {}),
        ("selu", "SELU", {}),
        ("celu", "CELU", {}),
    ],
)
def test_agrees_with_torch_nn(name, module, options):
    import torch

    x = np.arange(-12, 12, 0.125, dtype="float32")
    theirs = value_and_gradients(getattr(torch.nn, module)(**options).eval(), x)
    np.testing.assert_allclose(value_and_gradients(kr.get(name), x), theirs, rtol=1e-6, atol=5e-6)
