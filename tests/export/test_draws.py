"""Models that are random at inference, against the distributions that they should have."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.stats
import tensorflow as tf
from keras import layers, ops

import keras_rectifiers as kr
from exporting import Step, chain, run
from keras_rectifiers_export import ExportError, to_onnx, verify


class Drawing(layers.Layer):
    def __init__(self, draw):
        super().__init__(name="drawing")
        self.draw, self.seeds = draw, keras.random.SeedGenerator(1)

    def call(self, x):
        return self.draw(x, self.seeds)


def latent(x, seeds):
    return x + ops.exp(x) * keras.random.normal(ops.shape(x), seed=seeds)


def twice(x, seeds):
    first, second = (keras.random.normal(ops.shape(x), seed=seeds) for _ in range(2))
    return x + first - second


class Training(layers.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x, training=True)


# A layer, and the distribution of its output for an input of -1.
RANDOM = {
    "VAE": (lambda: Drawing(latent), scipy.stats.norm(-1, np.exp(-1))),
    "two draws": (lambda: Drawing(twice), scipy.stats.norm(-1, 2**0.5)),
    "RReLU": (lambda: Training(kr.RReLU(0.1, 0.3)), scipy.stats.uniform(-0.3, 0.2)),
    "TensorFlow": (lambda: Step(lambda x: x + tf.random.normal(tf.shape(x))), scipy.stats.norm(-1)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", RANDOM)
def test_the_file_draws_as_the_model_does(name, path):
    make, distribution = RANDOM[name]
    model = chain((50,), make())
    with pytest.raises(ExportError, match="random=True"):
        to_onnx(model, path)
    seeds = [np.array(x) for x in model.variables]
    assert "distribution" in str(to_onnx(model, path, random=True))
    assert all(map(np.array_equal, seeds, map(np.array, model.variables)))
    session, x = onnxruntime.InferenceSession(path), -np.ones((100, 50), "float32")
    first, second = (session.run(None, {"x": x})[0].ravel() for _ in range(2))
    assert (first != second).mean() > 0.99
    assert scipy.stats.kstest(first, distribution.cdf).pvalue > 1e-9


PROBABILITIES = np.float32([0.1, 0, 0.6, 0.3])
WHOLE_NUMBERS = {
    "categories": lambda x, seeds: keras.random.categorical(x, 3, seed=seeds),
    "TensorFlow's categories": lambda x, _: tf.random.categorical(x, 3),
    "integers": lambda x, seeds: keras.random.randint((ops.shape(x)[0], 3), -2, 2, seed=seeds) + 2,
    "TensorFlow's integers": lambda x, _: tf.random.uniform((tf.shape(x)[0], 3), 0, 4, "int64"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", WHOLE_NUMBERS)
def test_categories_and_integers(name, path):
    to_onnx(chain((4,), Drawing(WHOLE_NUMBERS[name])), path, random=True)
    with np.errstate(divide="ignore"):
        drawn = run(path, np.tile(np.log(PROBABILITIES) + 80, (4000, 1)))
    shares = np.bincount(drawn.ravel(), minlength=4) / drawn.size
    expected = PROBABILITIES if "categories" in name else np.full(4, 0.25)
    np.testing.assert_allclose(shares, expected, rtol=0.15)


def test_a_policy_with_other_weights_or_another_sampler_fails(path):
    def policy():
        steps = [layers.Dense(4), Drawing(latent), layers.Dense(4), Step(lambda x: 3 * x)]
        steps[1].name = "noise"
        return chain((4,), *steps, Drawing(WHOLE_NUMBERS["categories"]))

    to_onnx(model := policy(), path, random=True)
    assert not verify(policy(), path, random=True).passed
    file = onnx.load(path)
    next(node for node in file.graph.node if node.op_type == "LessOrEqual").op_type = "Greater"
    onnx.save(file, path)
    assert "categorical distribution" in verify(model, path, random=True).failures[0]


def test_monte_carlo_dropout(path):
    to_onnx(chain((None,), Training(layers.Dropout(0.25))), path, random=True)
    y = run(path, np.ones((100, 100), "float32"))
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3])
    assert np.mean(y == 0) == pytest.approx(0.25, abs=0.03)


def test_the_draws_of_one_file_are_independent(path):
    to_onnx(chain((64,), *(Training(layers.Dropout(0.1)) for _ in range(6))), path, random=True)
    kept = np.mean(run(path, np.ones((5000, 64), "float32")) > 0)
    assert kept == pytest.approx(0.9**6, abs=0.004)


def test_sessions_repeat_each_other_only_under_one_seed(path):
    to_onnx(chain((50,), Drawing(latent)), path, random=True)

    def first_run(seed=None):
        if seed is not None:
            onnxruntime.set_seed(seed)
        return run(path, np.zeros((1, 50), "float32"))

    np.testing.assert_array_equal(first_run(1), first_run())
    assert (first_run(1) != first_run(987_654_321)).all()


@pytest.mark.parametrize(
    ("op_type", "spoiled", "message"),
    [("Sin", "Tanh", "distribution"), ("Exp", "Tanh", "differs")],
)
def test_a_wrong_draw_or_a_wrong_use_of_it_fails(op_type, spoiled, message, path):
    model = chain((5,), Drawing(latent))
    to_onnx(model, path, random=True)
    file = onnx.load(path)
    next(node for node in file.graph.node if node.op_type == op_type).op_type = spoiled
    onnx.save(file, path)
    assert message in verify(model, path, random=True).failures[0]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda x, _: x + keras.random.normal(ops.shape(x), seed=3), "the same seed"),
        (lambda x, s: x + keras.random.gamma(ops.shape(x), 2.0, seed=s), "normal and uniform"),
    ],
)
def test_draws_that_a_file_cannot_make(draw, message, path):
    with pytest.raises(ExportError, match=message) as caught:
        to_onnx(chain((5,), Drawing(draw)), path, random=True)
    assert "'drawing'" in str(caught.value)
