"""Swaps in layers and models with code of their own."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
from backends import run_python
from blocks import SPELLINGS, FeedForward, helper

X = np.random.default_rng(0).normal(size=(7, 4)).astype("float32")


def output(model, x=X):
    return ops.convert_to_numpy(model(x))


def by_hand(block, activation, x=X):
    gate, up, down = (
        layer.get_weights()[0].astype(float) for layer in (block.gate, block.up, block.down)
    )
    return (activation(x @ gate) * (x @ up)) @ down


def relu(x):
    return np.maximum(x, 0)


def built(model):
    model(X)
    return model


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_whatever_a_model_holds_is_swapped(spelling):
    model = built(FeedForward(spelling))
    before = output(model)
    assert [site.name for site in kr.find_sites(model)] == ["silu"]
    swapped = kr.swap_activations(model, "silu", "relu")
    assert isinstance(swapped, FeedForward) and type(swapped).__name__ == "FeedForward"
    assert [site.name for site in kr.find_sites(swapped)] == ["relu"]
    np.testing.assert_allclose(output(swapped), by_hand(model, relu), atol=1e-6)
    np.testing.assert_array_equal(output(model), before)
    again = kr.swap_activations(swapped, "relu", "tanh")
    np.testing.assert_allclose(output(again), by_hand(model, np.tanh), atol=1e-6)


RELOAD = """
import sys, keras, numpy, keras_rectifiers
sys.path.append(sys.argv[2])
import blocks
model = keras.saving.load_model(sys.argv[1] + "/model.keras")
y = model(numpy.load(sys.argv[1] + "/x.npy"))
numpy.save(sys.argv[1] + "/y.npy", keras.ops.convert_to_numpy(y))
"""


@pytest.mark.slow
def test_the_swap_and_what_it_learned_open_in_a_new_process(tmp_path):
    x = keras.Input((4,))
    blocks = [FeedForward(spelling) for spelling in SPELLINGS]
    model = keras.Model(x, layers.concatenate([block(x) for block in blocks]))
    swapped = kr.swap_activations(model, "silu", kr.PReLU(axis=-1))
    slopes = [weight for weight in swapped.trainable_weights if weight.name == "alpha"]
    assert [tuple(weight.shape) for weight in slopes] == [(5,)] * len(blocks)
    for weight in slopes:
        weight.assign(np.full(5, 0.7))
    swapped.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X)
    run_python("-c", RELOAD, tmp_path, Path(__file__).parents[1])
    expected = np.hstack([by_hand(block, lambda x: np.maximum(x, 0.7 * x)) for block in blocks])
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-6)


@keras.saving.register_keras_serializable("tests")
class Backbone(keras.Model):
    """A graph that is made again from its arguments, as keras-hub's are."""

    def __init__(self, depth=1, **kwargs):
        self.blocks = [FeedForward("function", name=f"block_{i}") for i in range(depth)]
        x = inputs = keras.Input((4,))
        for block in self.blocks:
            x = block(x)
        super().__init__(inputs, ops.silu(layers.Activation("silu")(x)), **kwargs)
        self.depth = depth

    def get_config(self):
        return {"name": self.name}  # It forgets an argument, as one of theirs does.

    @classmethod
    def from_config(cls, config):
        return cls(**config)


def test_a_model_that_rebuilds_itself_stays_swapped(tmp_path):
    model = Backbone(2)
    swapped = kr.swap_activations(model, "silu", "relu")
    expected = relu(by_hand(model.blocks[1], relu, by_hand(model.blocks[0], relu)))
    for turn in range(2):
        assert isinstance(swapped, Backbone) and swapped.depth == 2
        np.testing.assert_allclose(swapped.predict(X, verbose=0), expected, atol=1e-6)
        swapped.save(tmp_path / f"{turn}.keras")
        swapped = keras.saving.load_model(tmp_path / f"{turn}.keras")
    clone = type(swapped).from_config(swapped.get_config())
    assert {site.name for site in kr.find_sites(clone)} == {"relu"}


def test_a_swapped_subclassed_model_trains():
    model = built(FeedForward("list"))
    model.compile(keras.optimizers.Adam(0.02), "mse")
    swapped = kr.swap_activations(model, "silu", "swish")
    loss = swapped.fit(X, X, epochs=5, verbose=0).history["loss"]
    assert loss[-1] < loss[0] and swapped.held[1].get_weights()[0] != 1


def test_the_gate_of_a_gated_unit(tmp_path):
    model = keras.Sequential([keras.Input((4,)), kr.SwiGLU(gate_first=True)])
    kr.swap_activations(model, "silu", "relu").save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(output(loaded), relu(X[:, :2]) * X[:, 2:])


class Calls(layers.Layer):
    def __init__(self, how, **kwargs):
        super().__init__(**kwargs)
        self.how = how

    def call(self, x, training=False):
        if self.how == "training":
            return ops.silu(x) if training else x
        if self.how == "numpy":
            return x * float(np.tanh(1.0))
        if self.how == "unused":
            return ops.silu(x) if x.shape[-1] == 99 else x
        return {"op": ops.silu, "helper": helper, "ours": kr.functional.silu}[self.how](x)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda how=how: Calls(how, name="block") for how in ("op", "helper", "ours", "training")),
        lambda: layers.Lambda(lambda x: ops.silu(x) + 1, name="block"),
        lambda: layers.Dense(4, lambda x: ops.silu(x) + 1, name="block"),
    ],
)
def test_one_that_is_fixed_in_code_is_an_error_that_shows_the_way_out(make):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4, "silu", name="free"), make()])
    with pytest.raises(ValueError, match=r"silu in 'block'.*self.activation = kr.get\('silu'\)"):
        kr.swap_activations(model, "silu", "gelu")
    swapped = kr.swap_activations(model, lambda site: site.path == "free", "swish")
    np.testing.assert_allclose(output(swapped), output(model), atol=1e-6)


@pytest.mark.parametrize("how", ["numpy", "unused"])
def test_what_the_model_does_not_run_blocks_nothing(how):
    steps = [layers.Activation("tanh"), layers.Activation("silu"), Calls(how)]
    swapped = kr.swap_activations(
        keras.Sequential([keras.Input((4,)), *steps]), ["tanh", "silu"], "relu"
    )
    np.testing.assert_allclose(
        output(swapped), relu(X) * (np.tanh(1) if how == "numpy" else 1), 1e-6
    )


def test_a_model_that_was_never_called_needs_a_sample():
    with pytest.raises(ValueError, match="as `sample`"):
        kr.swap_activations(FeedForward("op"), "silu", "relu")
    model = FeedForward("op")
    swapped = kr.swap_activations(model, "silu", "relu", sample=X)
    np.testing.assert_allclose(output(swapped), by_hand(model, relu), atol=1e-6)
