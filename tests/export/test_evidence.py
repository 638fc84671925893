"""A verdict rests on what was compared, and the report says what that was."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops

from exporting import Step, assert_agrees, chain, normal, run
from keras_rectifiers_export import to_onnx, verify


def masked_logits():
    ban = Step(lambda y: ops.where(ops.arange(5) == 0, -np.inf, y))
    return chain((4,), layers.Dense(5), ban, layers.Softmax())


def masked_by_a_logarithm():
    ban = Step(lambda y: y + ops.log(ops.cast(y < ops.max(y, -1, keepdims=True), "float32")))
    return chain((4,), layers.Dense(5), ban, layers.Softmax())


def masked_maximum():
    x, shown = keras.Input((32, 8)), keras.Input((32,), dtype="bool")
    largest = ops.max(ops.where(shown[..., None], layers.Dense(8)(x), -np.inf), 1)
    return keras.Model([x, shown], layers.Dense(3)(largest))


def before_a_pooling(function):
    steps = [layers.Conv2D(4, 3), layers.MaxPooling2D(), layers.Flatten(), layers.Dense(3)]
    return chain((8, 8, 1), Step(function), *steps)


HARD_TO_JUDGE = {
    "masked logits": masked_logits,
    "a logarithm as the mask": masked_by_a_logarithm,
    "a masked maximum": masked_maximum,
    "positive inputs": lambda: before_a_pooling(ops.log),
    "probabilities": lambda: before_a_pooling(lambda p: ops.log(p / (1 - p))),
    "inputs above 1": lambda: before_a_pooling(ops.arccosh),
}


@pytest.mark.parametrize("name", HARD_TO_JUDGE)
def test_a_file_is_told_from_one_with_other_weights(name, path):
    report = to_onnx(HARD_TO_JUDGE[name](), path)
    assert not report.inconclusive and report.compared["model"] > 1
    assert not verify(HARD_TO_JUDGE[name](), path).passed


def test_an_output_with_no_definite_answer_is_inconclusive(path):
    def too_large(factor):
        return chain((3,), Step(lambda x: ops.cast(factor * (ops.abs(x) + 1), "int32")))

    to_onnx(chain((3,), Step(lambda x: ops.cast(x, "int32"))), path)
    report = verify(too_large(1e12), path)
    assert report.inconclusive and "no definite answer" in str(report)
    assert not report.compared and report.left_out["Keras has no definite answer"] > 65


def test_one_output_without_evidence_is_enough(path):
    x = keras.Input((3,))
    flat = layers.Dense(2, kernel_initializer="zeros", name="flat")(x)
    report = to_onnx(keras.Model(x, [layers.Dense(2)(layers.Dense(4)(x)), flat]), path)
    assert report.inconclusive and "inconclusive for 'flat'" in str(report)


def test_an_axis_that_had_one_size_only_is_inconclusive(path):
    model = chain((None,), Step(lambda x: ops.tanh(ops.reshape(x, (ops.shape(x)[0], 7)))))
    report = to_onnx(model, path, normal(3, 7))
    assert report.inconclusive and "axis 'length'" in str(report)
    assert not to_onnx(model, path, input_signature=[keras.InputSpec(shape=(None, 7))]).inconclusive


def test_the_report_counts_the_examples(path):
    model = chain((3,), layers.Dense(2))
    report = to_onnx(model, path, normal(600, 3))
    # The generated batches have 65 rows, 1 row, and 65 again at each of three larger spreads.
    assert report.compared == {"model": 600, "record": 4 * 65 + 1} and not report.left_out
    assert "600 answered by the model, 261 answered by the record" in str(report)
    assert to_onnx(model, path, dtype="float16").left_out == {"too large for float16": 2 * 65}


def test_rows_that_only_fill_a_batch_are_not_counted(path):
    model = keras.Model(x := keras.Input((3,), batch_size=4), layers.Dense(2)(x))
    assert to_onnx(model, path, normal(10, 3)).compared["model"] == 10


def test_the_model_answers_for_every_shape_of_the_sample(path):
    heights = set()

    class Watched(keras.Sequential):
        def predict_step(self, data):
            shape = tf.shape(keras.tree.flatten(data)[0])
            tf.numpy_function(lambda sizes: heights.add(int(sizes[1])), [shape], [])
            return super().predict_step(data)

    model = Watched([keras.Input((None, None, 1)), layers.Conv2D(2, 1), layers.UpSampling2D()])
    report = to_onnx(model, path, (normal(2, n, n, 1) for n in range(4, 11)))
    assert heights == set(range(4, 11)) and report.compared["model"] == 14


def test_a_half_precision_model_answers_for_its_sample(path):
    model = chain((3,), layers.Dense(2, dtype="mixed_float16"))
    assert to_onnx(model, path, normal(300, 3)).compared["model"] == 300
    assert model.layers[0].compute_dtype == "float16"


@pytest.mark.parametrize("is_last", [True, False])
def test_a_dead_channel_before_a_batch_norm_is_no_fault(is_last, path):
    dead = tf_keras.layers.Conv2D(64, 1, activation="relu")
    norm, rest = tf_keras.layers.BatchNormalization(), [tf_keras.layers.Conv2D(2, 1)]
    model = tf_keras.Sequential([tf_keras.Input((4, 4, 3)), dead, norm, *rest * (not is_last)])
    dead.set_weights([normal(1, 1, 3, 64) * (np.arange(64) < 32), np.zeros(64)])
    scale, mean, variance = np.random.default_rng(0).uniform(0.5, 3, (3, 64))
    norm.set_weights([scale, scale * mean / np.sqrt(variance + 1e-3) + 2e-3, mean, variance])
    x = normal(4, 4, 4, 3)
    assert not to_onnx(model, path, x).inconclusive
    np.testing.assert_allclose(run(path, x), model.predict(x, verbose=0), atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [2, 0, 4])
def test_a_relu_forecaster_is_not_refused_over_huge_inputs(seed, path):
    keras.utils.set_random_seed(seed)
    steps = [layers.LSTM(50, "relu", return_sequences=True), layers.LSTM(50, "relu")]
    model = chain((60, 1), *steps, layers.Dense(1))
    report = to_onnx(model, path)
    assert not report.inconclusive and report.excused["huge inputs"]
    assert_agrees(path, model, normal(5, 60, 1))


@pytest.mark.parametrize(("rtol", "passes"), [(0.0101, True), (0.0099, False)])
@pytest.mark.parametrize("is_stream", [False, True])
def test_rtol_is_a_share_of_the_largest_output(is_stream, rtol, passes, path):
    def model_with(shift):
        memory = [layers.SimpleRNN(2, stateful=True)] if is_stream else [layers.Flatten()]
        keras.utils.set_random_seed(0)
        # Its first column is always 100, so that is the scale.
        last = Step(lambda y: ops.tanh(y[:, :2]) * np.float32([0, 1]) + np.float32([100, shift]))
        return keras.Sequential([keras.Input(batch_shape=(2, 1, 3)), *memory, last])

    to_onnx(model_with(1), path)
    assert verify(model_with(0), path, rtol=rtol).passed == passes
