"""Models that carry state, against Keras fed the same chunks."""

import json

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers, ops

from exporting import chain, normal, ops_in, trained
from keras_rectifiers_export import ExportError, to_onnx, to_saved_model, verify


def streaming(*steps):
    return trained(keras.Sequential([keras.Input(batch_shape=(2, None, 3), name="x"), *steps]))


def assert_streams(path, model, report):
    session = onnxruntime.InferenceSession(path)
    state = {
        x.name: np.array(report.initial_state.get(x.name, np.zeros(x.shape)), x.dtype)
        for x in report.inputs[1:]
    }
    for steps in (3, 1, 7, 2):
        x = normal(2, steps, 3, seed=steps)
        x[0, -1] = 0
        y, *carried = session.run(None, {"x": x, **state})
        state = dict(zip(report.state.values(), carried, strict=True))
        np.testing.assert_allclose(y, model.predict_on_batch(x), 1e-4, 1e-5)


class Running(layers.Layer):
    """Takes off the mean so far, and delays by one step."""

    def __init__(self, make, **kwargs):
        super().__init__(**kwargs)
        self.count, self.total, self.last = make(1.0), make(np.zeros(3, "f")), make(np.ones(3, "f"))
        self.calls = make(0.0)  # No output depends on it.

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        before = self.last + 0
        self.last.assign(x[0, -1])
        self.total.assign_add(ops.sum(x, (0, 1)))
        self.count.assign_add(ops.cast(ops.shape(x)[1], "float32"))
        self.calls.assign_add(1.0)
        return x - self.total / self.count + before


STATEFUL = {
    "LSTM": lambda: [layers.LSTM(4, stateful=True, name="memory"), layers.Dense(2)],
    "stack": lambda: [
        layers.Masking(),
        layers.GRU(4, return_sequences=True, stateful=True),
        layers.SimpleRNN(2, stateful=True),
    ],
    "both ways": lambda: [layers.Bidirectional(layers.LSTM(2, stateful=True))],
    "loop": lambda: [layers.GRU(2, "gelu", stateful=True)],
    "variables": lambda: [Running(lambda x: keras.Variable(x, trainable=False))],
    "TensorFlow's variables": lambda: [Running(tf.Variable)],
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", STATEFUL)
def test_the_file_goes_on_where_the_model_is(name, path):
    model = streaming(*STATEFUL[name]())
    model.predict_on_batch(normal(2, 4, 3))
    before = [np.array(x) for x in model.variables]
    report = to_onnx(model, path)
    assert all(map(np.array_equal, before, map(np.array, model.variables)))
    assert report.initial_state.keys() == set(report.state.values())
    assert ("Loop" in ops_in(path)) == (name == "loop")
    assert len(report.state) == {"both ways": 4, "loop": 1}.get(name, 2 + ("variables" in name))
    assert_streams(path, model, report)


def test_state_is_named_and_paired_and_a_wrong_update_is_caught(path):
    model = keras.Sequential([keras.Input(batch_shape=(2, None, 3), name="x"), *STATEFUL["LSTM"]()])
    report = to_onnx(model, path)
    pairs = {"memory.new_state.0": "memory.state.0", "memory.new_state.1": "memory.state.1"}
    assert report.state == pairs and report.initial_state == {}
    file = onnx.load(path)
    stored = {entry.key: entry.value for entry in file.metadata_props}
    assert json.loads(stored["keras_rectifiers.state"]) == {"inputs": pairs, "start": {}}

    file.graph.output.extend([file.graph.output.pop(1)])
    onnx.save(file, path)
    assert "of a stream" in verify(model, path).failures[0]
    with pytest.raises(ExportError, match="to_onnx"):
        to_saved_model(model, path.with_name("saved"))


def test_an_update_in_a_branch_is_refused(path):
    class Sometimes(layers.Layer):
        def __init__(self):
            super().__init__(name="sometimes")
            self.seen = tf.Variable(0.0)

        def call(self, x):
            return x + tf.cond(x[0, 0] > 0, lambda: self.seen.assign_add(1.0), lambda: 0.0)

    with pytest.raises(ExportError, match=r"'sometimes' carries state.*assign it"):
        to_onnx(chain((3,), Sometimes()), path)
