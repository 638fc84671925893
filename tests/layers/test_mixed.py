"""Mixture, APL and Maxout."""

import keras
import mpmath as mp
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
import reference
from backends import MODES, value_and_gradients
from reference import CONTRACT, ROWS, assert_meets_contract, evaluate, points, truth

X = np.random.default_rng(0).normal(0, 2, (5, 4, 6)).astype("float32")
PARTS = ["relu", "elu", "silu"]
DTYPES = [d if d == "float32" else pytest.param(d, marks=pytest.mark.slow) for d in CONTRACT]


def policy(dtype):
    return f"mixed_{dtype}" if dtype.endswith("16") else dtype


def softmax(weight):
    powers = np.exp(np.asarray(weight, "float64"))
    return powers / powers.sum(axis=0)


def numpy(tensor):
    return ops.convert_to_numpy(tensor)


def with_weights(layer):
    return lambda x, *weights: layer.stateless_call(list(weights), [], x)[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("convex", [True, False])
def test_a_mixture_meets_the_contract(convex, dtype):
    layer, weight = kr.Mixture(PARTS, convex=convex, dtype=policy(dtype)), [0.5, 0.125, 0.25]
    layer.set_weights([np.array(weight)])
    shares, x = softmax(weight) if convex else np.array(weight), points(dtype)
    np.testing.assert_allclose(layer.shares, shares, rtol=1e-6)
    value, derivative = np.tensordot(shares, [truth(name, dtype) for name in PARTS], 1)
    normal = (np.abs(x.astype("float64")) >= np.finfo("float32").tiny) | (x == 0)
    for mode in MODES:
        y, gradient = value_and_gradients(layer, x, mode=mode)
        assert y.dtype == x.dtype
        assert_meets_contract(y, value, dtype, x)
        assert_meets_contract(gradient[normal], derivative[normal], dtype, x[normal])


@pytest.mark.parametrize("dtype", DTYPES)
def test_apl_meets_the_contract_with_learned_hinges(dtype):
    a, b = [0.25, -0.125, 0.5], [-1.5, 0.5, 2.0]
    layer = kr.APL(3, axis=None, dtype=policy(dtype))
    layer.set_weights([np.array(a), np.array(b)])
    x = points(dtype)[:: 16 if dtype.endswith("16") else 1]
    x = np.append(x[np.abs(x.astype("float64")) > 1e-37], np.array([0, *b], x.dtype))
    row = reference.apl(a, b)
    value, derivative = evaluate(row.value, x), evaluate(row.derivative, x)
    for mode in MODES:
        y, gradient = value_and_gradients(layer, x, mode=mode)
        assert_meets_contract(y, value, dtype, x)
        assert_meets_contract(gradient, derivative, dtype, x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("axis", [None, 1, -1])
def test_the_gradients_of_hinges(axis, mode):
    layer = kr.APL(axis=axis)
    layer.build(X.shape)
    a, b = np.random.normal(size=(2, *layer.a.shape)).astype("float32")
    y, _, for_a, for_b = value_and_gradients(with_weights(layer), X, a, b, mode=mode)
    x = X.reshape(-1) if axis is None else np.moveaxis(X, axis, -1).reshape(-1, X.shape[axis])
    reach = np.maximum(b[:, None] - x, 0)
    expected = np.maximum(x, 0) + (a[:, None] * reach).sum(axis=0)
    y = y if axis is None else np.moveaxis(y, axis, -1)
    np.testing.assert_allclose(y.reshape(x.shape), expected, atol=1e-5)
    np.testing.assert_allclose(for_a, reach.sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(for_b, a * (reach > 0).sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("axis", [None, 1])
def test_the_gradients_of_shares_and_of_a_part(axis, mode):
    layer = kr.Mixture(["relu", kr.Swish(), "tanh"], axis=axis)
    layer.build(X.shape)
    weight = np.random.normal(size=layer.share.shape).astype("float32")
    beta = np.array(0.7, "float32")
    y, _, for_weight, for_beta = value_and_gradients(
        with_weights(layer), X, weight, beta, mode=mode
    )
    x, shares = X.astype("float64"), softmax(weight).reshape(3, 1, -1, 1)
    sigmoid = 1 / (1 + np.exp(-0.7 * x))
    parts = np.stack([np.maximum(x, 0), x * sigmoid, np.tanh(x)])
    expected = (shares * parts).sum(axis=0)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    pulls = (shares * (parts - expected)).sum(axis=(1, 3))
    np.testing.assert_allclose(for_weight, pulls if axis else pulls.sum(axis=1), atol=1e-4)
    np.testing.assert_allclose(for_beta, (shares[1] * x * x * sigmoid * (1 - sigmoid)).sum(), 1e-4)


@pytest.mark.parametrize("convex", [True, False])
def test_a_mixture_starts_equal_and_learns_which_part_made_the_data(convex):
    x = np.linspace(-3, 3, 256, dtype="float32")[:, None]
    model = keras.Sequential([keras.Input((1,)), kr.Mixture(PARTS, convex=convex)])
    np.testing.assert_allclose(model.layers[0].shares, 1 / 3)
    model.compile(keras.optimizers.Adam(0.1), "mse")
    y = evaluate(ROWS["elu"].value, x).astype("float32")
    for _ in range(150):
        model.train_on_batch(x, y)
    np.testing.assert_allclose(model.layers[0].shares, [0, 1, 0], atol=0.06)


def test_hinges_start_apart_and_learn_a_bend():
    x = np.linspace(-3, 3, 256, dtype="float32")[:, None]
    model = keras.Sequential([keras.Input((1,)), kr.APL()])
    np.testing.assert_allclose(np.ravel(model.get_weights()), [0, 0, -1 / 3, 1 / 3])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    y = evaluate(reference.apl([0.5, 0.8], [-1, 1]).value, x).astype("float32")
    for _ in range(300):
        model.train_on_batch(x, y)
    np.testing.assert_allclose(model.predict_on_batch(x), y, atol=0.15)


def test_a_part_is_told_when_it_trains():
    layer, x = kr.Mixture([kr.RReLU(0.1, 0.5), "linear"]), -np.ones((50, 4), "float32")
    np.testing.assert_allclose(numpy(layer(x)), -0.65, rtol=1e-6)
    drawn = numpy(layer(x, training=True))
    assert drawn.min() >= -0.75 and drawn.max() <= -0.55 and drawn.std() > 0.04


def test_a_part_keeps_its_penalty():
    layer = kr.Mixture([kr.JumpReLU(0.5, l0=0.1, axis=None), "relu"])
    layer(np.float32([[1, 0, 2, 3]]), training=True)
    np.testing.assert_allclose(numpy(sum(layer.losses)), 0.3, rtol=1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", CONTRACT)
@pytest.mark.parametrize(("pieces", "axis"), [(2, -1), (3, 2), (4, 1), (1, -1)])
def test_maxout_is_exact_and_ties_share_the_gradient(pieces, axis, dtype, mode):
    x = X.round().astype(points(dtype).dtype)
    y, gradient = value_and_gradients(kr.Maxout(pieces, axis, dtype=policy(dtype)), x, mode=mode)
    runs = np.moveaxis(x.astype("float64"), axis, -1)
    runs = runs.reshape(*runs.shape[:-1], -1, pieces)
    np.testing.assert_array_equal(np.moveaxis(y, axis, -1), runs.max(axis=-1))
    wins = runs == runs.max(axis=-1, keepdims=True)
    found = np.moveaxis(gradient, axis, -1).reshape(runs.shape)
    assert_meets_contract(found, wins / wins.sum(axis=-1, keepdims=True), dtype, runs)


@pytest.mark.parametrize("mode", MODES)
def test_maxout_keeps_nan_and_infinity(mode):
    x = np.float32([[np.nan, 1, 1, np.nan, -np.inf, -np.inf, np.inf, 0]])
    y, _ = value_and_gradients(kr.Maxout(), x, mode=mode)
    np.testing.assert_array_equal(y, [[np.nan, np.nan, -np.inf, np.inf]])


@pytest.mark.parametrize(
    ("make", "formula"),
    [
        (kr.Maxout, lambda x: np.maximum(x[..., ::2], x[..., 1::2])),
        (lambda: kr.Mixture(["relu", "sigmoid"]), lambda x: (x.clip(0) + 1 / (1 + np.exp(-x))) / 2),
    ],
)
def test_masks_pass_through_with_a_free_length(make, formula):
    steps = [layers.Masking(), make(), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None, 6)), *steps])
    y = model.predict_on_batch(X * np.float32([1, 1, 1, 0])[:, None])
    np.testing.assert_allclose(y, formula(X[:, :3]).mean(axis=1), atol=1e-6)


def test_masked_steps_do_not_compete_in_maxout(tmp_path):
    steps = [layers.Masking(), kr.Maxout(axis=1), layers.GlobalAveragePooling1D()]
    x = np.float32([-3, -2, -1, 0, 0, 0]).reshape(1, 6, 1)
    inputs = keras.Input((None, 1))
    keras.Model(inputs, steps[2](steps[1](steps[0](inputs)))).save(tmp_path / "model.keras")
    y = keras.saving.load_model(tmp_path / "model.keras").predict_on_batch(x)
    np.testing.assert_array_equal(y, [[-1.5]])


@keras.saving.register_keras_serializable("tests")
def cube(x):
    return x * x * x


def test_they_come_back_from_a_file(tmp_path):
    x = keras.Input((4, 6))
    shared = kr.Mixture(["gelu", kr.PReLU(axis=-1), cube, layers.LeakyReLU(0.2)], axis=-1)
    y = layers.Dense(6, shared)(layers.Dense(6, shared)(x / 4))
    y = kr.Maxout(3)(layers.Dense(6, kr.APL(3))(kr.Mixture(["tanh", "mish"], convex=False)(y)))
    model = keras.Model(x, y)
    model(X)
    model.set_weights([np.random.normal(0, 0.5, weight.shape) for weight in model.weights])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(numpy(loaded(X)), numpy(model(X)))
    assert len(loaded.weights) == len(model.weights)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kr.Mixture("relu"), "must be a list"),
        (lambda: kr.Mixture([]), "must be a list"),
        (lambda: kr.Mixture(["relu", "eswich"]), "The nearest are eswish"),
        (lambda: kr.Mixture(PARTS, convex="yes"), "convex='yes'"),
        (lambda: kr.Mixture(["relu", kr.Maxout()])(X), "keep their input's shape"),
        (lambda: kr.Mixture(PARTS, axis=-1).shares, "Call it first"),
        (lambda: kr.APL(0), "hinges=0"),
        (lambda: kr.functional.apl(X, [1.0], [1.0, 2.0]), "a row for each hinge"),
        (lambda: kr.Maxout(0), "pieces=0"),
        (lambda: kr.Maxout(4)(X), "multiple of `pieces`"),
        (lambda: kr.Maxout(axis=3)(keras.Input((4,))), "axis=3"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_reference_derivative_of_apl_belongs_to_its_value():
    row = reference.apl([0.3, -0.7], [-1, 1])
    for x in map(mp.mpf, (-2.5, -0.5, 0.5, 2.5)):
        assert abs(mp.diff(row.value, x) - row.derivative(x)) < 1e-20
