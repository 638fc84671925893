"""RReLU and TRec, which differ between training and inference."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import stats

import keras_rectifiers as kr
from backends import BACKEND, MODES, run_python, tensorflow_only, value_and_gradients

MINUS_ONE = -np.ones((200, 100), "float32")


def slopes(layer):
    return -ops.convert_to_numpy(layer(MINUS_ONE, training=True))


def test_slopes_are_uniform_and_independent():
    layer = kr.RReLU(0.1, 0.4, seed=1)
    first, second = slopes(layer), slopes(layer)
    assert first.min() >= 0.1 and first.max() <= 0.4
    assert stats.kstest(first.ravel(), stats.uniform(0.1, 0.3).cdf).pvalue > 0.001
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.03
    np.testing.assert_array_equal(ops.convert_to_numpy(layer(-MINUS_ONE, training=True)), 1)


@pytest.mark.skipif(BACKEND != "torch", reason="compares with torch.nn")
def test_slopes_are_distributed_as_those_of_torch_nn():
    import torch

    theirs = -torch.nn.RReLU()(torch.tensor(MINUS_ONE)).numpy()
    assert stats.ks_2samp(slopes(kr.RReLU()).ravel(), theirs.ravel()).pvalue > 0.001


def test_a_seed_or_the_global_seed_reproduces_the_slopes():
    np.testing.assert_array_equal(slopes(kr.RReLU(seed=3)), slopes(kr.RReLU(seed=3)))
    assert (slopes(kr.RReLU(seed=3)) != slopes(kr.RReLU(seed=4))).any()
    runs = []
    for _ in range(2):
        keras.utils.set_random_seed(5)
        runs.append([slopes(kr.RReLU()), slopes(kr.RReLU())])
    np.testing.assert_array_equal(*runs)
    assert (runs[0][0] != runs[0][1]).any()


@pytest.mark.parametrize("mode", MODES)
def test_the_backward_pass_uses_the_slopes_of_the_forward_pass(mode):
    layer = kr.RReLU()
    y, gradient = value_and_gradients(lambda x: layer(x, training=True), MINUS_ONE, mode=mode)
    assert y.std() > 0.05
    np.testing.assert_array_equal(gradient, -y)


PLACES = {
    "direct": lambda layer: layer,
    "nested": lambda layer: keras.Sequential([keras.Sequential([layer])]),
    "inline": lambda layer: layers.Dense(1, layer, use_bias=False, kernel_initializer="ones"),
}


def frozen_model(layer, place, jit_compile=False):
    """A model whose loss against zeros is the size of the activation's output."""
    scale = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), scale, PLACES[place](layer)])
    model.compile(keras.optimizers.SGD(0.0), "mae", jit_compile=jit_compile)
    return model


@pytest.mark.sweep
@pytest.mark.parametrize("jit_compile", [False] if BACKEND == "torch" else [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_rrelu_draws_afresh_in_fit_only(place, jit_compile):
    model = frozen_model(kr.RReLU(), place, jit_compile)
    x, y = np.float32([[-1]]), np.float32([[0]])
    losses = model.fit(x, y, epochs=4, verbose=0).history["loss"]
    assert len(set(losses)) == 4 and all(1 / 8 <= loss <= 1 / 3 for loss in losses)
    assert model.evaluate(x, y, verbose=0) == pytest.approx(11 / 48)
    assert model.predict(x, verbose=0) == pytest.approx(-11 / 48)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("keep_threshold", "at_inference"), [(False, 0.5), (True, 0)])
def test_trec_drops_its_threshold_at_inference(place, keep_threshold, at_inference):
    model = frozen_model(kr.TRec(keep_threshold=keep_threshold), place)
    x, y = np.float32([[0.5]]), np.float32([[0]])
    assert model.fit(x, y, verbose=0).history["loss"] == [0]
    assert model.evaluate(x, y, verbose=0) == at_inference
    assert model.predict(x, verbose=0) == at_inference
    assert ops.convert_to_numpy(model(x, training=True)) == 0


MIRRORED = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, numpy as np, keras_rectifiers as kr

keras.utils.set_random_seed(0)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    inputs = keras.Input((4,))
    branches = [kr.get(name)(keras.layers.Dense(4)(inputs)) for name in kr.names()]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.concatenate(branches)))
    model.compile(keras.optimizers.Adam(0.01), "mse")
x = np.random.normal(size=(256, 4)).astype("float32")
loss = model.fit(x, np.abs(x[:, :1]), epochs=6, verbose=0).history["loss"]
(prelu,) = [layer for layer in model.layers if isinstance(layer, kr.PReLU)]
print(strategy.num_replicas_in_sync, loss[-1] < loss[0] / 4, prelu.alpha.numpy() != 0.25)
"""


@pytest.mark.slow
@tensorflow_only
def test_training_on_two_devices():
    assert run_python("-c", MIRRORED).split() == ["2", "True", "True"]
