"""float16 files where the arithmetic really is float16. onnxruntime's CPU provider widens it."""

import numpy as np
import onnx
import pytest
from keras import layers, ops
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import keras_rectifiers as kr
from exporting import Step, assert_agrees, chain, normal, run, trained
from keras_rectifiers_export import ExportError, to_onnx

STEPS = {
    "layer norm": layers.LayerNormalization,
    "RMS norm": layers.RMSNormalization,
    "group norm": lambda: layers.GroupNormalization(2),
    "unit norm": layers.UnitNormalization,
    "a deviation by hand": lambda: Step(lambda x: x / ops.std(x, -1, keepdims=True)),
    "a mean of squares": lambda: Step(lambda x: ops.sqrt(ops.mean(x * x, -1))),
    "softmax": layers.Softmax,
    "log-sum-exp": lambda: Step(lambda x: ops.logsumexp(x, -1)),
    **{name: lambda name=name: kr.get(name) for name in ("mish", "softplus", "gelu_tanh", "elu")},
}


class Softplus(OpRun):
    """onnx 1.20's own overflows in float32 too."""

    def _run(self, x):
        return (np.logaddexp(x, x.dtype.type(0)),)


@pytest.mark.parametrize("name", STEPS)
def test_values_whose_squares_overflow(name, path):
    model, x = trained(chain((5, 8), layers.Dense(16), STEPS[name]())), 300 * normal(4, 5, 8)
    to_onnx(model, path, x, dtype="float16")
    with np.errstate(all="ignore"):
        (y,) = ReferenceEvaluator(str(path), new_ops=[Softplus]).run(None, {"x": x})
    expected = model.predict(x, verbose=0)
    np.testing.assert_allclose(y, expected, atol=0.02 * np.abs(expected).max())


def test_a_value_that_float16_cannot_hold_is_refused(path):
    model = chain((4,), layers.Dense(4), layers.Dense(4))
    model.set_weights([np.eye(4) * 900, np.zeros(4), np.eye(4) / 900, np.zeros(4)])
    with pytest.raises(ExportError, match=r"first layer .*float32"):
        to_onnx(model, path, 300 * normal(4, 4), dtype="float16")


THRESHOLDS = {
    "TRec": lambda: kr.TRec(0.5, keep_threshold=True, name="jump"),
    "JumpReLU": lambda: kr.JumpReLU(0.5, name="jump"),
    "rounding": lambda: Step(ops.round, name="jump"),
    "routing": lambda: Step(lambda x: x * ops.one_hot(ops.argmax(x, -1), 256), name="jump"),
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_what_feeds_a_threshold_stays_in_float32(name, path):
    model = chain((64,), layers.Dense(256), THRESHOLDS[name](), layers.Dense(64))
    assert "threshold in 'jump' stays in float32" in str(to_onnx(model, path, dtype="float16"))
    weights = {tuple(t.dims): t.data_type for t in onnx.load(path).graph.initializer}
    assert (weights[64, 256], weights[256, 64]) == (
        onnx.TensorProto.FLOAT,
        onnx.TensorProto.FLOAT16,
    )
    x = normal(200, 64)
    expected = model.predict(x, verbose=0)
    np.testing.assert_allclose(run(path, x), expected, atol=0.005 * np.abs(expected).max())


def test_a_final_label_leaves_the_weights_in_float16(path):
    model = chain((8,), layers.Dense(16), Step(lambda x: ops.argmax(x, -1)))
    assert to_onnx(model, path, dtype="float16").passed
    assert onnx.TensorProto.FLOAT16 in {t.data_type for t in onnx.load(path).graph.initializer}


def test_a_recurrent_op_whose_first_output_alone_is_read(path):
    model = chain((7, 3), layers.Bidirectional(layers.LSTM(4, return_sequences=True)))
    to_onnx(model, path, dtype="float16")
    assert_agrees(path, model, normal(2, 7, 3), atol=5e-3)


def incomes(log_mean):
    """A model of a table whose columns differ in scale, and its rows."""
    rng = np.random.default_rng(0)
    columns = [rng.lognormal(log_mean, 0.7, 2000), rng.normal(40, 12, 2000), np.full(2000, 3.0)]
    x, norm = np.stack(columns, 1).astype("float32"), layers.Normalization()
    norm.adapt(x)
    return chain((3,), norm, layers.Dense(32, "relu"), layers.Dense(1)), x


def assert_right_in_float16(path, model, x):
    (y,), expected = ReferenceEvaluator(str(path)).run(None, {"x": x}), model.predict_on_batch(x)
    np.testing.assert_allclose(y, expected, atol=4e-3 * np.abs(expected).max())


@pytest.mark.parametrize("has_sample", [True, False])
def test_raw_columns_are_normalized_before_they_become_float16(has_sample, path):
    model, x = incomes(11)
    assert not to_onnx(model, path, x if has_sample else None, dtype="float16").inconclusive
    assert_right_in_float16(path, model, x)


def test_an_output_in_raw_units_is_scaled_after_it_leaves_float16(path):
    model = chain((8,), layers.Dense(8, "relu"), layers.Dense(1), layers.Rescaling(3e4, 5e4))
    to_onnx(model, path, dtype="float16")
    assert_right_in_float16(path, model, 3 * normal(200, 8))
