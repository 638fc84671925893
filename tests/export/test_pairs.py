"""Each pair of modes works, or is refused for a reason. tests/hub has those with text."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from exporting import normal, run_stream
from keras_rectifiers_export import UsageError, to_onnx, verify

SOURCES = ("Keras 2", "SavedModel")
DTYPES = ("float16", "int8")
MODES = ("state", "random", "channels first", "cache", *DTYPES, *SOURCES)
PAIRS = [pair for pair in itertools.combinations(MODES, 2) if pair not in (SOURCES, DTYPES)]
ROWS = 4


def build(modes):
    """Its outputs are a prediction, and the same with noise if it is random."""
    library = tf_keras if "Keras 2" in modes else keras
    layers, x = library.layers, library.Input((4, 4, 3), batch_size=ROWS, name="x")
    y = layers.Reshape((16, 8))(layers.Conv2D(8, 3, padding="same", activation="relu")(x))
    y = layers.GRU(16, stateful=True)(y) if "state" in modes else layers.Flatten()(y)
    y = layers.Dense(4, name="a")(y)
    spread = float("random" in modes)

    def shaken(y):
        return y + tf.random.normal(tf.shape(y)) if spread else 1.0 * y

    model = library.Model(x, [y, layers.Lambda(shaken, output_shape=(4,), name="b")(y)])
    model.compile(loss="mse")
    return model


def saved(model, folder):
    module = tf.Module()
    states = [state for layer in model.layers for state in getattr(layer, "states", None) or ()]
    module.held = [variable.value for variable in (*model.variables, *states)]
    spec = tf.TensorSpec((ROWS, 4, 4, 3), name="x")
    serve = tf.function(lambda x: dict(zip("ab", model(x), strict=True)), input_signature=[spec])
    tf.saved_model.save(module, folder, serve)
    return folder


def refusal(modes):
    if {"random", "int8"} <= modes:
        return "draws would hide what the rounding does"
    if {"cache", "random"} <= modes:
        return "your loop draws from them"
    if {"cache", "channels first"} <= modes:
        return "takes no image"
    return "is for keras-hub's CausalLM" if "cache" in modes else None


@pytest.mark.sweep
@pytest.mark.parametrize("pair", PAIRS, ids=" and ".join)
def test_a_pair_of_modes(pair, path):
    modes = set(pair)
    model, sample = build(modes), normal(400, 4, 4, 3)
    source = saved(model, path.with_name("saved")) if "SavedModel" in modes else model
    options = {
        "dtype": next((dtype for dtype in DTYPES if dtype in modes), None),
        "random": "random" in modes,
        "channels_first": "channels first" in modes,
        "cache": "cache" in modes,
    }
    if reason := refusal(modes):
        with pytest.raises(UsageError, match=reason):
            to_onnx(source, path, sample, **options)
        return
    report = to_onnx(source, path, sample, **options)
    assert bool(report.state) == ("state" in modes)
    assert report.inconclusive == bool(report.examples_needed)
    assert verify(source, path, sample, **options).passed

    chunks = normal(50, ROWS, 4, 4, 3, seed=1)
    want = np.stack([model.predict_on_batch(x)[0] for x in chunks])
    fed = np.moveaxis(chunks, -1, 2) if "channels first" in modes else chunks
    got, noisy = run_stream(path, fed, outputs=2)
    error = np.sqrt(np.square(got - want).mean()) / want.std()
    assert error < {None: 1e-5, "float16": 3e-3, "int8": 0.05}[options["dtype"]]
    assert (noisy - got).std() == pytest.approx(float("random" in modes), abs=0.1)
