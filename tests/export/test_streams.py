"""A stream is checked until its state is full, and int8 is fitted to it as it runs."""

import json

import keras
import numpy as np
import onnxruntime
import pytest
import tf_keras
from keras import layers, ops

from exporting import Carry, functional, normal, run_stream
from keras_rectifiers_export import UsageError, to_onnx, verify


def delay_line(length):
    def delay(x, line):
        return line[:1], ops.concatenate([line[1:], x])

    return Carry(delay, ((length, 4), "float32", 0))


def after_a_count(limit):
    def gate(x, count):
        return ops.where(count > limit, x, 0.0), count + 1

    return Carry(gate, ((), "int32", 0))


LATE = {
    "a delay of 10": lambda: delay_line(10),
    "a count of 100,000": lambda: after_a_count(100_000),
    "a delay of 600": lambda: delay_line(600),
    "a delay of 5,000": lambda: delay_line(5000),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", LATE)
def test_layers_that_only_act_late_in_a_stream_are_checked(name, path):
    ours, other = (functional((1, 4), LATE[name](), layers.Dense(2, name="y")) for _ in range(2))
    assert not to_onnx(ours, path).inconclusive
    assert "of a stream" in verify(other, path).failures[0]


def test_a_count_is_taken_past_the_constant_that_wraps_it(path):
    def wrapping(period):
        def tick(x, count):
            return x * ops.cast(count % 2, "float32"), (count + 1) % period

        return functional((1, 4), Carry(tick, ((), "int32", 0)))

    to_onnx(wrapping(70_001), path)
    assert not verify(wrapping(50_001), path).passed


def test_a_stream_that_drifts_by_rounding_is_inconclusive(path):
    cell = layers.SimpleRNN(
        32, stateful=True, recurrent_initializer=keras.initializers.Orthogonal(3)
    )
    report = to_onnx(functional((2, 4, 2), cell, layers.Dense(3)), path)
    assert report.inconclusive and "drifts away" in str(report)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["GRU", "LSTM", "SimpleRNN"])
@pytest.mark.parametrize("library", [keras, tf_keras], ids=["Keras 3", "Keras 2"])
def test_a_model_trained_in_batches_serves_any_number_of_streams(library, kind, path):
    memory = getattr(library.layers, kind)(4, stateful=True)
    model = library.Sequential([library.Input((5, 8), batch_size=32, name="x"), memory])
    assert "For any number" in str(to_onnx(model, path))
    chunks, signature = normal(3, 32, 5, 8), [keras.InputSpec(shape=(None, 5, 8))]
    report = to_onnx(model, path, np.concatenate(chunks), input_signature=signature)
    assert not report.inconclusive and report.inputs[1].shape == ("batch", 4)
    expected = np.stack([model.predict_on_batch(x) for x in chunks])
    for rows in (1, 4):
        np.testing.assert_allclose(
            run_stream(path, chunks[:, :rows]), expected[:, :rows], atol=1e-5
        )


def test_a_sample_is_played_as_one_stream(path):
    def clipped(most):
        def total(x, so_far):
            return ops.tanh(x) + ops.tanh(ops.relu(so_far * so_far - most)), so_far + x

        return keras.Sequential(
            [keras.Input(batch_shape=(1, 4)), Carry(total, ((1, 4), "float32", 0))]
        )

    to_onnx(clipped(1e14), path)
    sample = normal(300, 4) + 1e4
    assert verify(clipped(1e14), path, sample).compared["model"] > 300
    assert "sample of 300" in verify(clipped(8e12), path, sample).failures[0]


def test_the_report_names_a_convolution_that_forgets(path):
    def window(x, past):
        both = ops.concatenate([past, x], 1)
        return both, both[:, -2:]

    def memory():
        return layers.GRU(4, stateful=True, return_sequences=True)

    forgets = layers.Conv1D(4, 3, padding="causal", name="forgets")
    assert "'forgets'" in " ".join(to_onnx(functional((1, None, 8), forgets, memory()), path).notes)
    keeps = [Carry(window, ((1, 2, 8), "float32", 0)), layers.Conv1D(4, 3), layers.Conv1D(4, 1)]
    assert to_onnx(functional((1, 6, 8), *keeps, memory()), path).notes == []
    frames = [layers.Conv2D(2, 3), layers.Reshape((1, -1))]
    assert to_onnx(functional((1, 6, 6, 1), *frames, memory()), path).notes == []


def test_an_infinite_start_is_stored_as_json(path):
    peak = Carry(lambda x, most: (ops.maximum(most, x),) * 2, ((1, 2), "float32", -np.inf))
    report = to_onnx(functional((1, 2), peak), path)
    stored = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    start = json.loads(stored["keras_rectifiers.state"], parse_constant=pytest.fail)["start"]
    for values in (start, report.initial_state, json.loads(report.to_json())["initial_state"]):
        assert np.array(values["carry.state.0"], "float32").tolist() == [[-np.inf, -np.inf]]


def sliding_window(length):
    def window(x, past):
        both = ops.concatenate([past, x], 1)
        return both, both[:, 1:]

    steps = [
        layers.Conv1D(32, length + 1, activation="relu"),
        layers.Conv1D(32, 1, activation="relu"),
    ]
    carry = Carry(window, ((1, length, 8), "float32", 0))
    model = functional((1, 1, 8), carry, *steps, layers.Flatten(), layers.Dense(2))
    model.compile(loss="mse")
    return model


def test_int8_is_calibrated_and_judged_on_a_full_state(path):
    model, chunks = sliding_window(15), normal(300, 1, 1, 8, seed=1)
    report = to_onnx(model, path, normal(600, 1, 8), dtype="int8")
    want = np.stack([model.predict_on_batch(x) for x in chunks])[20:]
    got = run_stream(path, chunks)[20:]
    error = (np.sqrt(np.square(want - got).mean(0)) / want.std(0)).max()
    assert error < 0.06 and max(report.output_errors.values()) == pytest.approx(error, rel=0.4)


def test_int8_needs_a_sample_that_fills_the_state(path):
    report = to_onnx(sliding_window(150), path, normal(200, 1, 8), dtype="int8", rtol=1)
    assert report.inconclusive and "too short to fill" in str(report)
    memory = layers.GRU(8, stateful=True)
    with pytest.raises(UsageError, match="single chunk"):
        to_onnx(functional((8, 2, 8), memory, layers.Dense(8)), path, normal(8, 2, 8), dtype="int8")
