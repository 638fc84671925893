import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from keras import layers, ops

import keras_rectifiers as kr
from backends import BACKEND, skip_without_channels_first, tensorflow_only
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
        (three_dead, [X, X[:5]], "ambiguous"),
        (lambda: three_dead(None), X, "no activation"),
    ],
)
def test_nothing_to_measure(model, data, message):
    with pytest.raises(ValueError, match=message):
        kr.activation_stats(model(), data)


@pytest.mark.parametrize("after", [[], [layers.Dropout(0.5)], [layers.BatchNormalization(axis=1)]])
@pytest.mark.parametrize("inline", [False, True])
def test_the_units_of_a_channels_first_convolution(inline, after):
    skip_without_channels_first()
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


def test_each_unit_has_a_firing_rate():
    firing = kr.activation_stats(three_dead(), X, 64)["d"].firing
    np.testing.assert_array_equal(firing, (X @ KERNEL + BIAS > 0).mean(axis=0))


def test_top_k_is_counted_along_its_own_axis():
    x = np.float32([[[3, 1], [2, 2], [1, 3]]])
    model = keras.Sequential([keras.Input((3, 2)), kr.TopK(1, axis=1, name="code")])
    np.testing.assert_array_equal(kr.activation_stats(model, x)["code"].firing, [0.5, 0, 0.5])


def test_recurrent_state_carries_over_batches_and_is_left_as_it_was():
    x, rnn = keras.Input((5, 4), batch_size=2), layers.LSTM(3, stateful=True)
    model, data = keras.Model(x, kr.ELU(name="act")(rnn(x))), X[:30].reshape(6, 5, 4)
    stats = kr.activation_stats(model, data)["act"]
    assert not any(ops.convert_to_numpy(state).any() for state in rnn.states)
    outputs = [ops.convert_to_numpy(model(batch)) for batch in np.split(data, 3)]
    assert stats.mean == pytest.approx(np.mean(outputs), abs=1e-6)


A, B, Y = X[:, :3], X[:, 3:], X[:, 0]


class Pairs(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return (A[i::2], B[i::2]), Y[i::2]


def saved(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def torch_loader(_):
    torch = pytest.importorskip("torch") if BACKEND == "torch" else pytest.skip("needs PyTorch")
    return torch.utils.data.DataLoader([((a, b), y) for a, b, y in zip(A, B, Y, strict=True)], 64)


TWO_INPUTS = {
    "list": lambda _: [A, B],
    "tuple": lambda _: (A, B),
    "labels": lambda _: ([A, B], Y),
    "labels and weights": lambda _: ((A, B), Y, Y),
    "names": lambda _: {"b": B, "a": A, "label": Y},
    "names and labels": lambda _: ({"a": A, "b": B}, Y),
    "tensors": lambda _: [ops.convert_to_tensor(A), ops.convert_to_tensor(B)],
    "float64 and a flat column": lambda _: [A.astype("float64"), B[:, 0]],
    "file": lambda folder: saved(folder, a=A, b=B, y=Y),
    "generator": lambda _: (([A[i::3], B[i::3]], Y[i::3]) for i in range(3)),
    "generator without labels": lambda _: ((A[i::3], B[i::3]) for i in range(3)),
    "PyDataset": lambda _: Pairs(),
    "DataLoader": torch_loader,
}


class Joined(keras.Model):
    def __init__(self):
        super().__init__()
        self.act = kr.ReLU(name="act")

    def call(self, inputs):
        return self.act(ops.concatenate(keras.tree.flatten(inputs), axis=-1))


@pytest.mark.parametrize("form", TWO_INPUTS)
def test_every_form_of_data(form, tmp_path):
    inputs = [keras.Input((3,), name="a"), keras.Input((1,), name="b")]
    model = keras.Model(inputs, kr.ReLU(name="act")(layers.Concatenate()(inputs)))
    stats = kr.activation_stats(model, TWO_INPUTS[form](tmp_path))
    assert_matches(stats["act"], np.maximum(X, 0), 0)


@pytest.mark.parametrize(
    ("example", "data"),
    [(X, (X, Y)), (X, pd.DataFrame(X)), ([A, B], (A, B)), ([A, B], ([A, B], Y))],
)
def test_a_subclassed_model_takes_what_it_was_built_on(example, data):
    model = Joined()
    model(example)
    assert_matches(kr.activation_stats(model, data)["act"], np.maximum(X, 0), 0)


@pytest.mark.parametrize("make", [pd.DataFrame, scipy.sparse.csr_matrix, np.ndarray.tolist])
def test_tables_and_matrices(make):
    stats = kr.activation_stats(three_dead(), (make(X), Y))
    assert_matches(stats["d"], np.maximum(X @ KERNEL + BIAS, 0), 0.3)
