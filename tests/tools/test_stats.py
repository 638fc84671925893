import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
from backends import tensorflow_only
from blocks import SPELLINGS, FeedForward
from reference import ROWS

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


@pytest.mark.parametrize("name", [name for name in ROWS if ROWS[name].value(-100) < 1])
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


@pytest.mark.parametrize("after", [[], [layers.Dropout(0.5)], [layers.BatchNormalization(axis=1)]])
@pytest.mark.parametrize("inline", [False, True])
def test_the_units_of_a_channels_first_convolution(inline, after):
    convolution = layers.Conv2D(
        4, 1, data_format="channels_first", activation="relu" * inline or None
    )
    model = keras.Sequential(
        [keras.Input((2, 5, 9)), convolution, *([] if inline else [*after, kr.ReLU()])]
    )
    convolution.bias.assign([-100, -100, 1, 1])
    (stats,) = kr.activation_stats(model, RNG.normal(size=(6, 2, 5, 9)).astype("float32")).values()
    assert (stats.units, stats.dead) == (4, 0.5)


@pytest.mark.parametrize("make", [lambda: kr.PReLU(axis=1), lambda: layers.PReLU(shared_axes=[2])])
def test_a_learned_activation_is_counted_along_its_own_axis(make):
    x = np.abs(RNG.normal(size=(6, 4, 9))).astype("float32") * np.float32([[1], [1], [1], [-1]])
    (stats,) = kr.activation_stats(keras.Sequential([keras.Input((4, 9)), make()]), x).values()
    assert (stats.units, stats.dead) == (4, 0.25)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.TimeDistributed(layers.Dense(10, "relu")),
        lambda: layers.EinsumDense("abc,cd->abd", (None, 10), "relu", "d"),
        lambda: layers.Dense(10, "relu"),
    ],
)
def test_masked_steps_do_not_count_in_any_layer(make):
    model = keras.Sequential([keras.Input((3, 4)), layers.Masking(), make()])
    model.set_weights([KERNEL, BIAS + 1])
    x = X.reshape(100, 3, 4) * np.float32([[1], [0], [1]])
    (stats,) = kr.activation_stats(model, x).values()
    assert_matches(stats, np.maximum(x[:, ::2] @ KERNEL + BIAS + 1, 0), 0.3)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_whatever_a_layer_holds_is_measured(spelling):
    model = FeedForward(spelling)
    model(X)
    gate = X @ model.gate.get_weights()[0]
    (stats,) = kr.activation_stats(model, X).values()
    assert_matches(stats, gate / (1 + np.exp(-gate)), 0)


def test_the_gate_of_a_gated_unit():
    (stats,) = kr.activation_stats(three_dead(None, kr.ReGLU(gate_first=True)), X).values()
    assert_matches(stats, np.maximum(X @ KERNEL + BIAS, 0)[:, :5], 0.6)


def test_a_quantized_layer():
    model = three_dead()
    model.quantize("int8")
    assert_matches(kr.activation_stats(model, X)["d"], ops.convert_to_numpy(model(X)), 0.3)


def test_what_cannot_be_measured_is_listed():
    steps = [layers.Lambda(lambda x: ops.elu(x) + 1, name="code"), layers.Reshape((2, 5))]
    model = three_dead("relu", *steps, layers.GRU(2, name="gru"), layers.Softmax(name="end"))
    stats = kr.activation_stats(model, X)
    assert list(stats) == ["d"]
    assert [path.split("/")[0] for path in stats.skipped] == ["code", "gru", "end"]
    assert "Not measured: code, elu: it is fixed in the layer's code" in str(stats)
