import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
from backends import tensorflow_only

X = np.random.default_rng(0).normal(size=(4, 6, 3)).astype("float32")


def shaken(model):
    rng = np.random.default_rng(1)
    model.set_weights([w + rng.uniform(0.05, 0.3, w.shape) for w in model.get_weights()])
    return model


def output(model, x=X):
    return ops.convert_to_numpy(model(x))


def everywhere(inline, layer, op):
    """One model with an activation in every kind of place."""
    inputs = keras.Input((6, 3), name="x")
    shared = layers.Dense(3, inline, name="shared")
    inner_input = keras.Input((6, 3))
    inner = keras.Model(inner_input, layer("deep")(shared(inner_input)), name="inner")
    stack = keras.Sequential([layers.Conv1D(3, 1, activation=inline), inner], name="stack")
    x = layers.BatchNormalization()(stack(shared(inputs)) - 1)
    x = op(layers.DepthwiseConv1D(1, activation=inline)(x) - 1)
    x = layers.TimeDistributed(layers.Dense(3, inline))(layers.Activation(inline, name="act")(x))
    x = layers.TimeDistributed(layer("wrapped"))(layers.Lambda(lambda x: x - 1)(x))
    x = layers.Bidirectional(layers.LSTM(2, inline, return_sequences=True))(x)
    x = layers.RNN([layers.GRUCell(2, inline), layers.SimpleRNNCell(2, "tanh")])(x)
    return keras.Model(inputs, layers.Dense(2, "sigmoid", name="head")(x), name="everywhere")


def test_the_result_is_the_model_one_would_have_written():
    model = shaken(everywhere("relu", lambda name: layers.ReLU(name=name), ops.relu))
    before, config = output(model), model.get_config()
    expected = everywhere("elu", lambda name: layers.ELU(name=name), ops.elu)
    expected.set_weights(model.get_weights())

    swapped = kr.swap_activations(model, "ReLU", "elu")
    np.testing.assert_allclose(output(swapped), output(expected), atol=1e-6)
    assert np.abs(output(swapped) - before).max() > 1e-4
    assert {x.name for x in model.layers} <= {x.name for x in swapped.layers}
    assert swapped.get_layer("shared") is swapped.get_layer("stack").layers[1].get_layer("shared")

    shaken(swapped)
    np.testing.assert_array_equal(output(model), before)
    assert model.get_config() == config


def small(*steps):
    return shaken(keras.Sequential([keras.Input((6, 3)), *steps]))


def test_only_what_was_asked_for():
    others = [layers.ReLU(6.0), layers.ReLU(negative_slope=0.1), layers.ReLU(threshold=0.5)]
    model = small(*others, kr.ReLU(), kr.GELU("tanh"), layers.Dense(2, "gelu"), layers.LSTM(2))
    swapped = kr.swap_activations(model, ["relu", "gelu"], "mish")
    assert [type(x) for x in swapped.layers[:5]] == [layers.ReLU] * 3 + [kr.Mish, kr.GELU]
    assert type(swapped.layers[5].activation) is kr.Mish
    assert type(kr.swap_activations(model, "relu6", "mish").layers[0]) is kr.Mish
    with pytest.raises(
        ValueError, match=r"'sigmoid'. The model has: relu6 ×1, leaky_relu ×1.*tanh"
    ):
        kr.swap_activations(model, "sigmoid", "mish")


def test_the_other_names_that_keras_has():
    model = small(layers.Dense(2, "swish"), layers.Activation("hard_silu"), kr.SiLU())
    swapped = kr.swap_activations(model, ("swish", "hard_swish"), "tanh")
    assert swapped.layers[1].activation is keras.activations.tanh
    assert isinstance(swapped.layers[0].activation, layers.Activation)
    assert type(swapped.layers[2]) is kr.SiLU


def test_a_predicate_and_our_functions():
    inputs = keras.Input((6, 3))
    x = layers.Dense(3, kr.functional.gelu, name="keep")(kr.functional.gelu(inputs))
    model = keras.Model(inputs, x)
    swapped = kr.swap_activations(model, lambda s: s.name == "gelu" and s.path != "keep", "relu")
    np.testing.assert_allclose(
        output(swapped), output(model.layers[-1], np.maximum(X, 0)), atol=1e-6
    )


def test_each_site_gets_its_own_seed_and_weights():
    model = small(layers.ReLU(), layers.ReLU(), layers.Conv1D(5, 1, activation="relu"))
    first, second, _ = kr.swap_activations(model, "relu", kr.RReLU(0.1, 0.2, seed=1)).layers
    assert (first.lower, first.upper) == (0.1, 0.2)
    assert ops.any(first(X, training=True) != second(X, training=True))
    swapped = kr.swap_activations(model, "relu", kr.PReLU(axis=-1))
    slopes = [w for w in swapped.trainable_weights if w.name == "alpha"]
    assert [tuple(w.shape) for w in slopes] == [(3,), (3,), (5,)]


def test_learned_activations_keep_their_weights_unless_swapped():
    model = keras.Sequential(
        [keras.Input((6, 3)), layers.Dense(3, kr.Swish(axis=-1)), layers.PReLU(), layers.ReLU()]
    )
    model(X)
    shaken(model)
    np.testing.assert_allclose(output(kr.swap_activations(model, "relu", "trec")), output(model))
    assert len(kr.swap_activations(model, ["prelu", "swish"], "elu").weights) == 2


def test_flags_policies_and_adapted_state_come_across():
    scale = layers.Normalization()
    scale.adapt(X * 5 + 3)
    base = keras.Sequential([layers.Dense(3, "relu"), layers.Dense(3)], name="base")
    model = keras.Sequential([keras.Input((6, 3)), scale, base, layers.ReLU(dtype="mixed_float16")])
    base.trainable = False
    base.layers[1].trainable = True
    base.layers[1].bias.trainable = False
    swapped = kr.swap_activations(model, "relu", kr.PReLU(0.0))
    new_base = swapped.get_layer("base")
    assert [x.trainable for x in (new_base, *new_base.layers)] == [False, False, True]
    assert [w.trainable for w in new_base.weights] == [False, False, False, True, False]
    assert swapped.layers[-1].dtype_policy.name == "mixed_float16"
    np.testing.assert_array_equal(output(swapped), output(model))


@tensorflow_only
def test_an_adapted_vocabulary_comes_across():
    lookup = layers.IntegerLookup()
    lookup.adapt(np.array([7, 7, 9]))
    steps = [keras.Input((2,), dtype="int64"), lookup, layers.Embedding(3, 2), layers.ReLU()]
    model, x = shaken(keras.Sequential(steps)), np.array([[9, 7], [1, 7]])
    np.testing.assert_array_equal(
        output(kr.swap_activations(model, "relu", "trec"), x), output(model, x)
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("relu", "gleu", "nearest"),
        ("relu", kr.GELU, "layer instance"),
        (layers.ReLU, "elu", "predicate"),
    ],
)
def test_bad_arguments(old, new, message):
    with pytest.raises(ValueError, match=message):
        kr.swap_activations(small(layers.ReLU()), old, new)


def test_the_result_trains_and_saves(tmp_path):
    model = small(layers.Dense(8, "relu"), layers.ReLU(), layers.Dense(3))
    model.compile(keras.optimizers.Adam(0.01), "mse")
    swapped = kr.swap_activations(model, "relu", "swish")
    loss = swapped.fit(X, X, epochs=5, verbose=0).history["loss"]
    assert loss[-1] < loss[0] and swapped.layers[0].activation.get_weights()[0] != 1
    swapped.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    np.testing.assert_array_equal(output(loaded), output(swapped))


@keras.saving.register_keras_serializable("tests")
class HoldsTanh(layers.Layer):
    def build(self, shape):
        self.act = keras.activations.tanh

    def call(self, x):
        return self.act(x)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: layers.Identity()(HoldsTanh()(x)),
        ops.tanh,
        lambda x: layers.Lambda(keras.activations.tanh)(x),
        lambda x: keras.Sequential([layers.Lambda(keras.activations.tanh)])(x),
        lambda x: layers.Activation("tanh")(x),
    ],
    ids=["attribute", "op", "lambda", "nested", "layer"],
)
def test_a_mask_goes_as_far_as_it_did(step, tmp_path):
    ids, x = keras.Input((4,), dtype="int32"), np.int32([[1, 2, 0, 0]])
    embedded = layers.Embedding(3, 4, mask_zero=True)(ids)
    model = shaken(keras.Model(ids, layers.GlobalAveragePooling1D()(step(embedded))))
    kr.swap_activations(model, "tanh", kr.PReLU(axis=-1)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.trainable_weights) == 2 and len(kr.activation_stats(loaded, x)) == 1
    for old, swapped in (("tanh", model), ("prelu", loaded)):
        same = kr.swap_activations(swapped, old, "tanh")
        np.testing.assert_allclose(output(same, x), output(model, x), atol=1e-6)
