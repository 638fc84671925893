import keras
import mpmath as mp
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
import reference
from backends import MODES, value_and_gradients

X = np.random.default_rng(0).normal(0, 2, (6, 3)).astype("float32")
TRAINABLE = [kr.PReLU, kr.Swish, kr.StarReLU, kr.JumpReLU, kr.XIELU, kr.APL]


def stored_xielu(alpha_p, alpha_n):
    return reference.xielu(reference.softplus(alpha_p), 0.5 + reference.softplus(alpha_n), 0.5)


def run_with(layer):
    def run(x, *weights):
        return layer.stateless_call(list(weights), [], x)[0]

    return run


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("axis", [None, -1])
@pytest.mark.parametrize(
    ("layer", "row", "values"),
    [
        (kr.PReLU, reference.leaky, [[0.1, -0.4, 1.5]]),
        (kr.Swish, reference.swish, [[0.5, 2.0, -1.0]]),
        (kr.StarReLU, reference.star, [[0.5, 2.0, -1.0], [0.1, 0.2, 0.3]]),
        (kr.XIELU, stored_xielu, [[0.5, 2.0, -1.0], [0.1, -2.0, 3.0]]),
    ],
)
def test_weight_gradients_match_the_reference(layer, row, values, axis, mode):
    layer = layer(axis=axis)
    layer.build(X.shape)
    weights = [np.array(value if axis else value[0], "float32") for value in values]
    _, _, *gradients = value_and_gradients(run_with(layer), X, *weights, mode=mode)
    for index, gradient in enumerate(gradients):
        orders = [int(other == index) for other in range(len(weights))]
        expected = np.zeros(3)
        for (_, channel), x in np.ndenumerate(X):
            at = [float(np.broadcast_to(weight, 3)[channel]) for weight in weights]
            expected[channel] += mp.diff(lambda *w, x=float(x): row(*w).value(x), at, orders)
        np.testing.assert_allclose(gradient, expected if axis else expected.sum(), rtol=1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("axis", [None, -1])
def test_the_jump_relu_threshold_gets_the_rectangle_estimator(axis, mode):
    layer = kr.JumpReLU(bandwidth=2.0, axis=axis)
    layer.build(X.shape)
    theta = np.array([0.5, 1.0, 2.0] if axis else 0.5, "float32")
    y, for_x, for_theta = value_and_gradients(run_with(layer), X, theta, mode=mode, upstream=3.0)
    np.testing.assert_array_equal(y, X * (theta < X))
    np.testing.assert_array_equal(for_x, 3 * (theta < X))
    estimate = 3 * -(theta / 2) * (np.abs((X - theta) / 2) < 0.5)
    assert estimate.any()
    np.testing.assert_allclose(for_theta, estimate.sum(axis=0 if axis else None), rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "row", "learned"),
    [
        (kr.PReLU, reference.leaky(0.6), [0.6]),
        (kr.Swish, reference.swish(2), [2]),
        (kr.StarReLU, reference.star(0.5, 0.3), [0.5, 0.3]),
        (kr.XIELU, stored_xielu(-0.5, 0.2), [-0.5, 0.2]),
        (lambda: kr.JumpReLU(0.5, bandwidth=0.1), reference.jump(1), [1]),
    ],
)
def test_the_weights_learn(make, row, learned):
    x = np.linspace(-3, 3, 512, dtype="float32")[:, None]
    model = keras.Sequential([keras.Input((1,)), make()])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    y = reference.evaluate(row.value, x).astype("float32")
    for _ in range(200):
        model.train_on_batch(x, y)
    np.testing.assert_allclose(np.ravel(model.get_weights()), learned, atol=0.1)


def test_a_chosen_axis_with_dynamic_height_and_width():
    model = keras.Sequential([keras.Input((2, None, None)), kr.PReLU(axis=1)])
    model.set_weights([np.float32([0.1, 0.5])])
    y = ops.convert_to_numpy(model(-np.ones((1, 2, 3, 2), "float32")))
    np.testing.assert_allclose(y[0].reshape(2, -1), [[-0.1] * 6, [-0.5] * 6])


@pytest.mark.parametrize("layer", TRAINABLE)
def test_weights_exist_as_soon_as_the_model_is_built(layer):
    used = [layer(axis=-1), layer(axis=None), layer(axis=-1, channels=4)]
    steps = [used[0], layers.Dense(4, activation=used[1]), layers.Dense(4, activation=used[2])]
    model = keras.Sequential([keras.Input((3,)), *steps])
    assert [each.weights[0].shape[layer is kr.APL :] for each in used] == [(3,), (), (4,)]
    assert len(model.trainable_weights) == 4 + 3 * len(used[0].weights)


@pytest.mark.parametrize("axis", [1, 5])
def test_an_axis_of_unknown_size_is_refused(axis):
    with pytest.raises(ValueError, match="axis=None"):
        kr.Swish(axis=axis)(keras.Input((None, 3)))


def test_initializer_regularizer_and_constraint():
    layer = kr.PReLU("ones", keras.regularizers.L1(0.5), "non_neg", axis=-1)
    model = keras.Sequential([keras.Input((3,)), layer])
    assert ops.convert_to_numpy(model.losses[0]) == 1.5
    model.compile(keras.optimizers.SGD(10.0), "mse")
    model.train_on_batch(X, np.abs(X))
    np.testing.assert_array_equal(layer.get_weights()[0], 0)


def test_the_jump_relu_threshold_stays_positive():
    assert kr.JumpReLU("zeros", axis=None).get_weights()[0] > 0
    model = keras.Sequential([keras.Input((3,)), kr.JumpReLU(1.0, bandwidth=4.0)])
    model.compile(keras.optimizers.SGD(100.0), "mse")
    model.train_on_batch(X, np.abs(X) + 1)
    np.testing.assert_allclose(model.get_weights()[0], 1e-6)


def shared_by_two(activation):
    steps = [layers.Dense(4, activation), layers.Dense(4, activation), layers.Dense(2)]
    return keras.Sequential([keras.Input((3,)), *steps])


@pytest.mark.parametrize("options", [{}, {"axis": -1}, {"axis": -1, "channels": 4}], ids=str)
@pytest.mark.parametrize("layer", TRAINABLE)
def test_one_activation_for_two_layers_is_still_one_after_loading(layer, options, tmp_path):
    model = shared_by_two(layer(**options))
    model(X)
    model.set_weights([np.abs(weight) + 0.1 for weight in model.get_weights()])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[0].activation is loaded.layers[1].activation
    np.testing.assert_array_equal(ops.convert_to_numpy(loaded(X)), ops.convert_to_numpy(model(X)))
    again = keras.saving.load_model(tmp_path / "model.keras")
    assert again.layers[0].activation is not loaded.layers[0].activation


@pytest.mark.parametrize("file", ["model.weights.h5", "model.keras"])
@pytest.mark.parametrize("layer", TRAINABLE)
def test_weights_load_before_the_first_call(layer, file, tmp_path):
    model, fresh = (shared_by_two(layer(axis=-1)) for _ in range(2))
    model(X)
    model.set_weights([np.abs(weight) + 0.1 for weight in model.get_weights()])
    (model.save if file == "model.keras" else model.save_weights)(tmp_path / file)
    fresh.load_weights(tmp_path / file)
    np.testing.assert_array_equal(ops.convert_to_numpy(fresh(X)), ops.convert_to_numpy(model(X)))


def test_a_model_saved_before_its_first_call_loads(tmp_path):
    model = shared_by_two(kr.PReLU(axis=-1))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(ops.convert_to_numpy(loaded(X)), ops.convert_to_numpy(model(X)))


def test_the_two_directions_of_a_recurrent_layer_keep_their_own_weights(tmp_path):
    both = layers.Bidirectional(layers.SimpleRNN(2, kr.PReLU()))
    model = keras.Sequential([keras.Input((3, 1)), both])
    both.backward_layer.activation.set_weights([np.float32(0.7)])
    model.save(tmp_path / "model.keras")
    both = keras.saving.load_model(tmp_path / "model.keras").layers[0]
    slopes = [
        side.activation.get_weights()[0] for side in (both.forward_layer, both.backward_layer)
    ]
    np.testing.assert_allclose(slopes, [0.25, 0.7])
