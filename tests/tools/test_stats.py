import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
from backends import tensorflow_only

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4)).astype("float32")
KERNEL = RNG.normal(size=(4, 10)).astype("float32")
BIAS = np.float32([-100] * 3 + [0] * 7)


def three_dead(activation="relu", *after):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(10, activation, name="d"), *after])
    model.layers[0].set_weights([KERNEL, BIAS])
    return model


def assert_matches(stats, y, dead):
    expected = (dead, (y == 0).mean(), y.mean(), y.std())
    assert (stats.dead, stats.sparsity, stats.mean, stats.std) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("batch_size", [7, 1000])
def test_a_known_number_of_dead_units(batch_size):
    stats = kr.activation_stats(three_dead(), X, batch_size)
    assert_matches(stats["d"], np.maximum(X @ KERNEL + BIAS, 0), dead=0.3)
    assert str(stats).splitlines()[1].split()[:4] == ["d", "relu", "10", "30.0%"]


def test_one_example_keeps_a_unit_alive():
    x = np.concatenate([X, 1e3 * KERNEL.T[:1]])
    dead = ((x @ KERNEL + BIAS) <= 0).all(axis=0).mean()
    assert kr.activation_stats(three_dead(), x)["d"].dead == dead < 0.3


@pytest.mark.parametrize("name", kr.names())
def test_dead_means_the_same_for_every_activation(name):
    stats = kr.activation_stats(three_dead(None, kr.get(name), layers.Softmax()), X)
    assert [(site.activation, site.dead) for site in stats.values()] == [(name, 0.3)]


@tensorflow_only
def test_a_dataset_with_labels():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((X, X[:, 0])).batch(32)
    assert_matches(
        kr.activation_stats(three_dead(), dataset)["d"], np.maximum(X @ KERNEL + BIAS, 0), 0.3
    )


def test_channels_ops_nested_and_subclassed_models():
    class Block(keras.Model):
        def __init__(self):
            super().__init__(name="block")
            self.act = kr.ELU(name="act")

        def call(self, x):
            return self.act(x)

    a, b = keras.Input((None, None, 3), name="a"), keras.Input((1,), name="b")
    model = keras.Model({"a": a, "b": b}, [Block()(a), ops.relu(b)])
    images = RNG.normal(size=(9, 4, 5, 3)).astype("float32") - np.float32([0, 0, 50])
    stats = kr.activation_stats(model, {"a": images, "b": -np.ones((9, 1), "float32")}, 4)
    assert_matches(stats.pop("block/act"), np.where(images > 0, images, np.expm1(images)), 1 / 3)
    assert [(site.activation, site.dead) for site in stats.values()] == [("relu", 1)]


def test_padding_does_not_count():
    model = keras.Sequential([keras.Input((3, 1)), layers.Masking(), kr.ReLU(name="act")])
    stats = kr.activation_stats(model, np.float32([[[2], [-1], [0]]]))
    assert_matches(stats["act"], np.array([2, 0]), dead=0)


def test_the_callback_logs_each_epoch():
    model = three_dead("relu", layers.Dense(1))
    model.compile("sgd", "mse")
    history = model.fit(
        X, X[:, :1], epochs=2, verbose=0, callbacks=[kr.ActivationStatsLogger((X, X[:, 0]))]
    )
    kernel, bias = model.layers[0].get_weights()
    assert history.history["d/dead"] == pytest.approx([0.3, 0.3])
    assert history.history["d/mean"][1] == pytest.approx(
        np.maximum(X @ kernel + bias, 0).mean(), 1e-5
    )
    assert history.history["d/mean"][0] != history.history["d/mean"][1]


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (three_dead, X[:0], "no examples"),
        (three_dead, [X, X[:5]], "same number"),
        (lambda: three_dead(None), X, "no activation"),
    ],
)
def test_nothing_to_measure(model, data, message):
    with pytest.raises(ValueError, match=message):
        kr.activation_stats(model(), data)
