"""Conversions on empty axes, repeated indices, masks of any fill, and NaN from inside the model."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers, ops

from exporting import Step, around, assert_agrees, chain, normal, run, trained
from keras_rectifiers_export import ExportError, to_onnx

REDUCTIONS = "sum mean prod max min var logsumexp any all cumsum cumprod softmax"
ON_EMPTY = {name: lambda x, name=name: getattr(ops, name)(x, axis=1) for name in REDUCTIONS.split()}
ON_EMPTY |= {
    "mean of differences": lambda x: ops.mean(x[:, 1:] - x[:, :-1], (1, 2)),
    "integers": lambda x: [
        f(tf.cast(x, dtype), 1)
        for f in (tf.reduce_sum, tf.reduce_prod, tf.reduce_max, tf.reduce_min)
        for dtype in ("int32", "int64")
    ],
    "product": lambda x: ops.einsum("bij,bik->bjk", x, x),
    "attention": lambda x: ops.softmax(x @ ops.swapaxes(x, 1, 2)) @ x,
    "flatten": lambda x: ops.reshape(x, (ops.shape(x)[0], ops.shape(x)[1] * 3)),
    "map": lambda x: tf.map_fn(tf.sin, ops.swapaxes(x, 0, 1)),
    "scan": lambda x: tf.scan(tf.add, ops.swapaxes(x, 0, 1), tf.reduce_sum(x, 1)),
    "pad": lambda x: [
        ops.pad(x, ((0, 0), (1, 2), (0, 0))),
        ops.roll(x, 1, 1),
        ops.tile(x, (1, 2, 1)),
    ],
    "sort": lambda x: [
        ops.sort(x, 2),
        ops.argmax(x, 2),
        ops.take_along_axis(x, ops.argsort(x, 2), 2),
    ],
    "gather by row": lambda x: tf.gather(x, ops.argsort(x[..., 0], 1), batch_dims=1),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", ON_EMPTY)
def test_an_empty_axis(name, path):
    model = around(Step(ON_EMPTY[name]), normal(2, 4, 3), free=[1])
    assert "no answer" not in str(to_onnx(model, path))
    for shape in ((2, 0, 3), (2, 1, 3), (0, 4, 3)):
        assert_agrees(path, model, normal(*shape))


@pytest.mark.parametrize("rnn", [layers.LSTM, layers.GRU])
def test_an_empty_input_does_not_abort_a_recurrent_op(rnn, path):
    steps = [layers.Embedding(5, 3, mask_zero=True), rnn(2, return_sequences=True)]
    to_onnx(model := trained(chain((None,), *steps, dtype="int32")), path)
    assert run(path, np.zeros((0, 4), "int32")).shape == (0, 4, 2)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        assert_agrees(path, model, np.zeros((2, 0), "int32"))


def test_an_empty_batch_does_not_abort_a_ranking(path):
    model = around(
        Step(lambda x: tf.gather(x, tf.argsort(x[..., 0]), batch_dims=1)), normal(2, 4, 3)
    )
    to_onnx(model, path)
    for rows in (0, 3):
        assert_agrees(path, model, normal(rows, 4, 3))


SCATTERS = {
    "sum": lambda x, ids: ops.segment_sum(x, ids % 4, 4),
    "update": lambda x, ids: tf.tensor_scatter_nd_update(x[:1] * 0, ids[:, None] % 1, tf.cumsum(x)),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_threads_do_not_race_on_a_repeated_index(name, path):
    x, ids = np.ones((100_000, 8), "float32"), np.zeros(100_000, "int32")
    to_onnx(around(Step(SCATTERS[name]), x, ids), path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(path, options)
    assert {session.run(None, {"x0": x, "x1": ids})[0][0, 0] for _ in range(30)} == {100_000}


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_vector_of_integers_is_summed_exactly(dtype, path):
    def sums(x):
        return [x - tf.reduce_sum(x), x * tf.reduce_prod(x), x + tf.reduce_mean(x // 4)]

    x = np.array([np.iinfo(dtype).max, np.iinfo(dtype).max - 2], dtype)
    to_onnx(model := around(Step(sums), x), path)
    assert_agrees(path, model, x)


def test_a_kernel_of_dynamic_size_is_refused(path):
    step = Step(lambda a, b: ops.correlate(a[0], b[0], "same")[None], name="sliding")
    with pytest.raises(ExportError, match=r"'sliding'.*only known when the model runs"):
        to_onnx(around(step, normal(1, 5), normal(1, 3), free=[1]), path)


LOWEST = float(np.finfo("float32").min)
MASKS = {
    "one": lambda s, keep, fill: ops.softmax(ops.where(keep, s, fill)),
    "zeroed": lambda s, keep, fill: ops.where(keep, ops.softmax(ops.where(keep, s, fill)), 0),
    "guarded": lambda s, keep, fill: ops.nan_to_num(ops.softmax(ops.where(keep, s, fill))),
    "stacked": lambda s, keep, fill: ops.softmax(
        ops.where(keep, ops.where(np.tri(4, dtype=bool), s, -1e9), fill)
    ),
    "after a sum": lambda s, keep, fill: ops.softmax(
        ops.where(keep, s - 1e9 * (1 - np.tri(4, dtype="float32")), fill)
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e9, -1e4])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_of_any_fill(name, fill, path):
    def attend(ids):
        q, k, v = (layers.Dense(4)(h) for h in [layers.Embedding(9, 4)(ids)] * 3)
        step = Step(
            lambda q, k, ids: MASKS[name](q @ ops.swapaxes(k, 1, 2), ids[:, None] > 0, fill)
        )
        return step(q, k, ids) @ v

    ids = np.int32([[1, 2, 3, 0], [0, 0, 0, 0], [0, 0, 5, 6]])
    to_onnx(model := trained(around(attend, ids)), path)
    assert_agrees(path, model, ids)


def test_logits_of_raw_inputs_may_be_as_low_as_the_fill(path):
    def attend(x):
        scores = ops.where(np.tri(3, dtype=bool), -x @ ops.swapaxes(x, 1, 2), -1e9)
        return ops.softmax(scores) @ x

    x = 1e5 + 1e4 * normal(2, 3, 2)
    to_onnx(model := around(Step(attend), x), path)
    assert_agrees(path, model, x)


MAKES_NAN = {
    "a mean of nothing": lambda x: x + layers.GlobalAveragePooling1D(keepdims=True)(x),
    "a root": Step(lambda x: ops.sqrt(x - 0.03)),
    "a quotient": Step(lambda x: ops.relu(x - 0.03) / ops.relu(x - 0.03)),
}


@pytest.mark.parametrize("name", MAKES_NAN)
def test_a_nan_from_inside_the_model_survives_a_recurrent_op(name, path):
    embedding, ids = layers.Embedding(3, 2, mask_zero=True), np.int32([[1, 1], [2, 1], [0, 0]])
    model = around(lambda x: layers.GRU(2)(layers.Dense(2)(MAKES_NAN[name](embedding(x)))), ids)
    embedding.embeddings.assign([[0, 0], [1, 1], [-1, 1]])
    to_onnx(model, path)
    assert_agrees(path, model, ids)
