"""Hashing, crossing, decoding and growing lists, against `predict`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from exporting import Step, around, assert_agrees, chain, normal, run
from keras_rectifiers_export import to_onnx

# Of every length, with both signs.
INTEGERS = np.array(
    [
        0,
        2**63 - 1,
        -(2**63),
        *(sign * (7**n + k) for n in range(23) for sign in (1, -1) for k in (0, 3)),
    ]
).reshape(-1, 1)


@pytest.mark.parametrize(
    "options",
    [{}, {"salt": [133, 2**40]}, {"mask_value": 7, "output_mode": "one_hot", "num_bins": 9}],
)
def test_hashing_integers(options, path):
    model = around(layers.Hashing(**{"num_bins": 2**31 - 1} | options), INTEGERS)
    to_onnx(model, path)
    assert_agrees(path, model, INTEGERS)
    assert_agrees(path, model, np.random.default_rng(0).integers(-(2**63), 2**63 - 1, (500, 1)))


def test_crossing_integers(path):
    model = around(lambda *both: layers.HashedCrossing(1000)(both), INTEGERS, INTEGERS)
    to_onnx(model, path)
    assert_agrees(path, model, INTEGERS, INTEGERS[::-1])


def test_a_feature_space_with_crosses(path):
    space = keras.utils.FeatureSpace(
        {"age": "float_discretized", "city": "string_categorical", "zip": "integer_hashed"},
        crosses=[("age", "city"), ("city", "zip")],
    )
    rows = {
        "age": normal(40),
        "city": np.array(["Oslo", "Lima"] * 20, object),
        "zip": np.arange(40),
    }
    space.adapt(tf.data.Dataset.from_tensor_slices(rows))
    model = keras.Model(space.get_inputs(), layers.Dense(1)(space.get_encoded_features()))
    to_onnx(model, path, rows)
    columns = [
        np.float32([[0.3], [-2]]),
        np.array([["Lima"], ["Pune"]], object),
        np.int32([[5], [99999]]),
    ]
    assert_agrees(path, keras.Model(model.inputs, model.outputs), *columns)


def blank_last(scores):
    steps = tf.fill([tf.shape(scores)[0]], 6)
    (labels,), _ = tf.nn.ctc_greedy_decoder(tf.transpose(scores, [1, 0, 2]), steps)
    return tf.sparse.to_dense(labels, -1)


def blank_first(scores):
    return ops.ctc_decode(scores, ops.full(ops.shape(scores)[:1], 6, "int32"))[0][0]


@pytest.mark.parametrize(("decode", "blank"), [(blank_last, 3), (blank_first, 0)])
def test_ctc_on_ties_and_on_a_blank_page(decode, blank, path):
    model, page = chain((6, 4), Step(decode)), normal(3, 6, 4)
    to_onnx(model, path, page.round())
    assert_agrees(path, model, normal(9, 6, 4, seed=1).round())
    page[..., blank] = 50
    assert_agrees(path, model, page)


@tf.function
def nested(x):
    items = tf.TensorArray("float32", 0, dynamic_size=True)
    for row in tf.range(tf.shape(x)[0]):
        for column in tf.range(3):
            items = items.write(items.size(), 2 * x[row, column])
    return tf.reshape(items.stack(), [-1, 3])


@tf.function
def with_gaps(x):
    items = tf.TensorArray("float32", 1, dynamic_size=True, element_shape=[3])
    for row in tf.range(tf.shape(x)[0]):
        items = items.write(2 * row, x[row])
    return items.stack()


@tf.function
def chosen(x):
    items = tf.TensorArray("float32", 0, dynamic_size=True, element_shape=[3])
    for row in tf.range(tf.shape(x)[0]):
        if x[row, 0] > 0:
            items = items.write(items.size(), x[row])
    return items.stack()


@pytest.mark.parametrize("function", [nested, with_gaps, chosen])
def test_a_tensor_array_may_grow(function, path):
    model = chain((3,), Step(function))
    to_onnx(model, path)
    for x in (normal(7, 3), -np.ones((1, 3), "float32")):
        assert_agrees(path, model, x)


def test_an_array_that_is_appended_to_has_its_shape_after_no_turns(path):
    def doubled(x):
        def turn(i, items):
            return i + 1, items.write(items.size(), 2 * x[:, i])

        start = (0, tf.TensorArray("float32", 0, dynamic_size=True))
        _, items = tf.while_loop(lambda i, _: i < tf.shape(x)[1], turn, start)
        return tf.transpose(items.stack(), [1, 0, 2])

    to_onnx(chain((None, 3), Step(doubled)), path)
    for x in (normal(2, 0, 3), normal(3, 5, 3)):
        np.testing.assert_array_equal(run(path, x), 2 * x, strict=True)
