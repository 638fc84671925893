"""TopK, and JumpReLU's L0 penalty."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
import reference
from backends import MODES, value_and_gradients

RNG = np.random.default_rng(0)
TIED = RNG.integers(-2, 4, (5, 7, 300)).astype("float32")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", reference.CONTRACT)
@pytest.mark.parametrize(("k", "axis"), [(1, -1), (70, 2), (300, -1), (3, 1), (2, 0)])
def test_top_k_keeps_the_first_of_equals(k, axis, dtype, mode):
    x = TIED.astype(reference.points(dtype).dtype)
    y, gradient = value_and_gradients(kr.TopK(k, axis, dtype=dtype), x, mode=mode)
    expected = reference.top_k(TIED, k, axis)
    np.testing.assert_array_equal(y.astype("float32"), expected)
    np.testing.assert_array_equal(gradient.astype("float32"), expected > 0)


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_counts_as_the_largest(mode):
    x = np.float32([[1, np.nan, 3, 2], [np.nan, 5, -np.nan, np.nan], [-np.inf, np.inf, 1, 1]])
    y, _ = value_and_gradients(kr.TopK(2), x, mode=mode)
    expected = [[0, np.nan, 3, 0], [np.nan, 0, np.nan, 0], [0, np.inf, 1, 0]]
    np.testing.assert_array_equal(y, expected)


def test_masked_steps_do_not_compete_and_a_short_axis_keeps_all():
    steps = [layers.Masking(9.0), kr.TopK(2, axis=1), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None, 1)), *steps])
    for x, mean in (([1, 9, 2, 4, 9], 2), ([3], 3)):
        assert model.predict(np.float32(x).reshape(1, -1, 1), verbose=0).item() == mean


def test_no_rows():
    assert tuple(kr.TopK(2)(np.zeros((0, 3), "float32")).shape) == (0, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kr.TopK(0), "at least 1"),
        (lambda: kr.TopK(1.5), "integer"),
        (lambda: kr.TopK(5)(keras.Input((4,))), "Lower k"),
        (lambda: kr.TopK(1, axis=2)(keras.Input((4,))), "another axis"),
        (lambda: kr.JumpReLU(l0=-1), "0 or more"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_top_k_by_swap_trains_and_saves(tmp_path):
    model = keras.Sequential([keras.Input((300,)), layers.Dense(16, "relu"), layers.Dense(1)])
    model.compile("adam", "mse")
    sparse, x = kr.swap_activations(model, "relu", kr.TopK(3)), TIED[0]
    loss = sparse.fit(x, x[:, :1], epochs=3, verbose=0).history["loss"]
    assert loss[-1] < loss[0]
    sparse.save(tmp_path / "model.keras")
    code = keras.saving.load_model(tmp_path / "model.keras").layers[0]
    kernel, bias = sparse.layers[0].get_weights()
    expected = reference.top_k(x @ kernel + bias, 3)
    np.testing.assert_allclose(ops.convert_to_numpy(code(x)), expected, atol=1e-5)


@pytest.mark.parametrize("axis", [-1, None])
@pytest.mark.parametrize("masked", [False, True])
def test_the_l0_penalty_and_its_gradient(axis, masked):
    x = RNG.normal(size=(6, 5, 4)).astype("float32")
    x[:, 3:] = 0.52  # Active, and near the threshold.
    jump = kr.JumpReLU(0.5, bandwidth=0.2, axis=axis, l0=0.03)
    model = keras.Sequential([keras.Input((5, 4)), layers.Masking(0.52 if masked else 9.0), jump])
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: 0 * ops.sum(y))
    loss = model.fit(x, x, batch_size=6, verbose=0).history["loss"]
    counted = x[:, :3] if masked else x
    assert loss == pytest.approx([0.03 * (counted > 0.5).sum() / 6])
    near = (np.abs(counted - 0.5) < 0.1).sum(axis=axis and (0, 1))
    np.testing.assert_allclose(jump.get_weights()[0], 0.5 + 0.03 * near / 0.2 / 6, 1e-5)


def test_without_l0_there_is_no_loss():
    layer = kr.JumpReLU()
    layer(TIED)
    assert layer.losses == []
