"""The check goes by the untouched model, so it sees what the export itself has misread."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from exporting import Step, assert_agrees, chain, normal, run, trained
from keras_rectifiers_export import ExportError, to_onnx, to_saved_model, verify
from keras_rectifiers_export.capture import reader, trace, variables

X = normal(6, 4)
samples = pytest.mark.parametrize("sample", [None, X], ids=["generated", "sample"])


class Writer(layers.Layer):
    """Calls `function(weight, x)`."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def build(self, shape):
        self.table = self.add_weight(shape=(4, 4), initializer="ones", trainable=False)

    def call(self, x):
        return self.function(self.table, x)


def masked(table, x):
    table.assign(table * np.tri(4, dtype="float32"))
    return x @ table


def counting(table, x):
    table.assign_add(ops.ones((4, 4)))
    return x @ table


def changing_ops(monkeypatch, op_type, change):
    take = reader.Reader._take

    def faulty(self, op, ops):
        return take(self, dataclasses.replace(op, **change(op)) if op.type == op_type else op, ops)

    monkeypatch.setattr(reader.Reader, "_take", faulty)


def swapped_operands(monkeypatch):
    changing_ops(monkeypatch, "Sub", lambda op: {"inputs": op.inputs[::-1]})
    return chain((4,), Step(lambda x: x - ops.tanh(x)))


def dropped_attribute(monkeypatch):
    changing_ops(monkeypatch, "Cumsum", lambda op: {"attrs": {**op.attrs, "reverse": False}})
    return chain((4,), Step(lambda x: tf.cumsum(x, 1, reverse=True)))


def missed_assignment(monkeypatch):
    monkeypatch.setattr(variables.Variables, "write", lambda self, op: None)
    return chain((4,), Writer(masked))


def missed_state(monkeypatch):
    def late(table, x):
        y = x @ table
        table.assign_add(ops.ones((4, 4)))
        return y

    monkeypatch.setattr(trace, "state_of", lambda *_: ())
    return chain((4,), Writer(late))


def lost_output(monkeypatch):
    predict = trace.Tracer.predict
    monkeypatch.setattr(trace.Tracer, "predict", lambda self, inputs: predict(self, inputs)[:1])
    return keras.Model(x := keras.Input((4,)), [layers.Dense(2)(x), layers.Dense(3)(x)])


@samples
@pytest.mark.parametrize(
    "plant", [swapped_operands, dropped_attribute, missed_assignment, missed_state, lost_output]
)
def test_a_fault_in_the_reader_is_caught(plant, sample, path, monkeypatch):
    # Where the write isn't seen, it isn't undone either, and the file is the one that is stale.
    with pytest.raises(
        ExportError, match=r"`predict` disagrees with the export's|'writer.* differs"
    ):
        to_onnx(plant(monkeypatch), path, sample)
    assert not path.exists()


@samples
def test_by_verify_and_in_a_half_precision_model_too(sample, path, monkeypatch):
    half = chain((4,), Step(lambda x: x - ops.tanh(x), dtype="mixed_float16"))
    to_onnx(half, path)
    to_saved_model(half, path.with_name("saved"))
    swapped_operands(monkeypatch)
    for file in (path, path.with_name("saved")):
        assert "`predict` disagrees" in verify(half, file, sample).failures[0]


def test_a_misreading_that_only_the_end_of_the_sample_shows(path, monkeypatch):
    changing_ops(monkeypatch, "Minimum", lambda op: {"inputs": op.inputs[:1] * 2})
    sample = np.concatenate([normal(600, 4), 2e9 + X])
    with pytest.raises(ExportError, match="sample of 606"):
        to_onnx(chain((4,), Step(lambda x: tf.minimum(x, 1e9))), path, sample)


class Subclassed(keras.Model):
    def __init__(self, first, layer):
        super().__init__()
        self.first, self.layer = first, layer

    def call(self, x):
        return self.layer(self.first(x))


def photo_model():
    model = Subclassed(lambda x: tf.image.convert_image_dtype(x, "float32"), layers.Conv2D(4, 3))
    photos = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), "uint8")
    model(photos)
    return model, photos


def test_a_subclassed_model_keeps_the_integers_of_its_sample(path):
    model, photos = photo_model()
    assert to_onnx(model, path, photos).inputs[0].dtype == "uint8"
    assert_agrees(path, model, 255 - photos)
    shifted = Subclassed(lambda x: x + tf.constant([0, 10], tf.int64), layers.Embedding(20, 4))
    shifted(ids := np.int64([[1, 2], [9, 0]]))
    assert to_onnx(shifted, path, ids).inputs[0].dtype == "int64"
    assert_agrees(path, shifted, ids[::-1])


def test_a_signature_whose_dtype_changes_what_the_sample_means(path):
    model, photos = photo_model()
    signature = [keras.InputSpec("float32", (None, 8, 8, 3))]
    with pytest.raises(ExportError, match="uint8 in the sample and float32 in the file"):
        to_onnx(model, path, photos, input_signature=signature)
    assert to_onnx(model, path, photos.astype("float32")).inputs[0].dtype == "float32"


@pytest.mark.parametrize(
    "formula",
    [lambda x: ops.log(ops.softmax(x)), lambda x: ops.log(1 + x * x), lambda x: ops.exp(-x) - 1],
)
def test_what_predict_rewrites_is_as_in_predict(formula, path):
    model, x = chain((3,), Step(formula)), np.float32([[0, 95, 1], [1e-9, 1e-12, 0]])
    to_onnx(model, path, x)
    assert_agrees(path, model, x, atol=0)


def in_a_slice(table, x):
    table.value[0].assign(table.value[0] + 1.0)
    return x @ table


def by_scatter(table, x):
    table.value.scatter_nd_add([[0, 0]], [1.0])
    return ops.take(table, ops.argmax(x, 1), 0)


def in_a_branch(table, x):
    tf.cond(x[0, 0] > 1e6, lambda: table.value.assign_add(tf.ones((4, 4))), lambda: table.value)
    return x @ table


def from_the_input(table, x):
    y = x @ table
    table.assign(ops.transpose(x) @ x)
    return y


def masked_too_late(table, x):
    y = x @ table
    return y + 0 * masked(table, x)


def settling_slowly(table, x):
    table.assign(ops.maximum(table - 0.25, 0))
    return x @ table


@pytest.mark.parametrize("function", [in_a_slice, by_scatter, in_a_branch])
def test_state_that_is_written_in_part_or_at_times_is_refused(function, path):
    model = chain((4,), Writer(function, name="memory"))
    before = model.get_weights()
    with pytest.raises(ExportError, match="'memory' carries state"):
        to_onnx(model, path)
    np.testing.assert_array_equal(model.get_weights(), before)


@pytest.mark.parametrize("function", [counting, from_the_input, masked_too_late, settling_slowly])
def test_any_write_that_changes_a_later_call_is_state(function, path):
    model, x = chain((4,), Writer(function, name="memory")), normal(3, 4)
    (state,) = model.get_weights()
    assert to_onnx(model, path).state == {"memory.new_state.0": "memory.state.0"}
    for _ in range(3):
        y, state = run(path, x, state)
        np.testing.assert_allclose(y, model.predict_on_batch(x), 1e-5, 1e-5)


def cleared_row(table, x):
    table.value[0].assign(tf.zeros(4))
    return x @ table


def scratch(table, x):
    table.assign(ops.transpose(x) @ x)
    return x @ table


def never_read(table, x):
    table.assign_add(ops.ones((4, 4)))
    return 2 * x


@pytest.mark.parametrize("export", [to_onnx, to_saved_model])
@pytest.mark.parametrize("function", [masked, cleared_row, scratch, never_read])
def test_other_writes_export_and_leave_the_model_as_it_was(function, export, path):
    model = trained(chain((4,), Writer(function)))
    before = model.get_weights()
    export(model, path, X)
    np.testing.assert_array_equal(model.get_weights(), before)
    assert model.predict_function is None
    if export is to_onnx:
        np.testing.assert_allclose(run(path, X), model.predict(X, verbose=0), rtol=1e-5)
