"""Files that leave out the padding, against `predict` on padding of every kind."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from keras import layers, ops

from exporting import Step, assert_agrees, normal, run, trained
from keras_rectifiers_export import to_onnx, verify

PACKED = "sequences computed without their padding"


def block(x, mask=None, **options):
    normed = layers.LayerNormalization()(x)  # The attention takes Keras's mask off its query.
    attended = layers.MultiHeadAttention(2, 4)(normed, normed, attention_mask=mask, **options)
    x = layers.Add()([x, attended])
    return layers.Add()([x, layers.Dense(8)(layers.Dense(24, "gelu")(x))])


def with_keras_masks(head, length=None, **options):
    ids = keras.Input((length,), dtype="int32", name="ids")
    x = layers.Embedding(30, 8, mask_zero=True)(ids)
    return keras.Model(ids, head(block(block(x, **options), **options)))


def with_a_padding_mask(head, **options):
    """As keras-hub's models are: only the keys are masked, and there are positions."""
    ids = keras.Input((None,), dtype="int32", name="ids")
    places = layers.Embedding(400, 8)(Step(lambda x: ops.arange(ops.shape(x)[1])[None])(ids))
    x, mask = layers.Embedding(30, 8)(ids) + places, ops.not_equal(ids, 0)
    keys = ops.expand_dims(mask, 1)
    return keras.Model(ids, head(block(block(x, keys, **options), keys, **options), mask))


def mean(x, mask):
    shown = ops.cast(ops.expand_dims(mask, 2), "float32")
    return ops.sum(x * shown, 1) / ops.maximum(ops.sum(shown, 1), 1)


def two_sequences():
    ids = [keras.Input((None,), dtype="int32") for _ in range(2)]
    source, target = (block(layers.Embedding(30, 8, mask_zero=True)(x)) for x in ids)
    crossed = layers.MultiHeadAttention(2, 4)(target, source)
    return keras.Model(ids, layers.GlobalAveragePooling1D()(layers.Dense(3)(crossed)))


MODELS = {
    "mean": lambda: with_a_padding_mask(mean),
    "first": lambda: with_a_padding_mask(lambda x, mask: x[:, 0]),
    "last, causal": lambda: with_a_padding_mask(lambda x, mask: x[:, -1], use_causal_mask=True),
    "mean, causal": lambda: with_a_padding_mask(mean, use_causal_mask=True),
    "max": lambda: with_a_padding_mask(
        lambda x, mask: ops.max(ops.where(ops.expand_dims(mask, 2), x, -1e4), 1)
    ),
    "masked sequence": lambda: with_a_padding_mask(
        lambda x, mask: ops.where(ops.expand_dims(mask, 2), x, 7.0)
    ),
    "Keras, mean": lambda: with_keras_masks(layers.GlobalAveragePooling1D()),
    "Keras, first": lambda: with_keras_masks(lambda x: layers.Dense(2)(x[:, 0])),
    "Keras, fixed": lambda: with_keras_masks(layers.GlobalAveragePooling1D(), 9),
    "Keras, causal": lambda: with_keras_masks(lambda x: x[:, 0], use_causal_mask=True),
}


def padded(rows, seed):
    """At the end, at the start, with holes, with none, and all over."""
    rng = np.random.default_rng(seed)
    patterns = ["111100000", "000001110", "101001000", "111111111", "000000000", "100000000"]
    keep = [[int(c) for c in patterns[row]] for row in rows]
    return (rng.integers(1, 30, (len(rows), 9)) * keep).astype("int32")


BATCHES = [[0], [1], [2], [4], [0, 2, 5], [1, 1], [4, 0], range(6)]


def rows_computed(path, ids):
    """By the widest Dense."""
    model = onnx.load(path)
    wide = {t.name for t in model.graph.initializer if list(t.dims) == [8, 24]}
    name = next(node.output[0] for node in model.graph.node if wide & set(node.input))
    model.graph.output.append(onnx.ValueInfoProto(name=name))
    return run(model, ids)[-1].size // 24


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_padding_of_every_kind(name, path):
    model = trained(MODELS[name]())
    assert to_onnx(model, path).rewrites[PACKED] == 1
    for seed, rows in enumerate(BATCHES):
        assert_agrees(path, model, padded(rows, seed), rtol=1e-4)
    assert rows_computed(path, padded([0, 2, 5], 0)) == 8 + 3 * name.startswith("last")


@pytest.mark.slow
def test_two_sequences_are_packed_apart(path):
    model = trained(two_sequences())
    assert to_onnx(model, path).rewrites[PACKED] == 2
    for rows in BATCHES:
        other = padded([(row + 1) % 6 for row in rows], 1)[:, :7]
        assert_agrees(path, model, padded(rows, 0), other, rtol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "head",
    [
        lambda x, mask: x,
        lambda x, mask: ops.mean(x, 1),
        lambda x, mask: mean(layers.Conv1D(4, 3, padding="same")(x), mask),
        lambda x, mask: mean(x - ops.mean(x, 0, keepdims=True), mask),
        lambda x, mask: x[:, 1],
    ],
)
def test_an_output_that_depends_on_the_padding_keeps_it(head, path):
    model = trained(with_a_padding_mask(head))
    to_onnx(model, path)
    for rows in BATCHES:
        assert_agrees(path, model, padded(rows, 0), rtol=1e-4)


def test_nan_in_the_padding_spreads_as_in_keras_and_stays_in_its_row(path):
    x, mask = keras.Input((None, 8)), keras.Input((None,), dtype="bool")
    y = block(x, ops.expand_dims(mask, 1))
    model = trained(keras.Model([x, mask], mean(y, mask)))
    assert to_onnx(model, path).rewrites[PACKED] == 1
    values, shown = normal(4, 9, 8), padded([0, 1, 3, 1], 0) > 0
    values[0, -1, 0] = values[2, -1, 3] = np.nan
    assert np.isnan(run(path, values, shown)).any(axis=1).tolist() == [True, False, True, False]
    assert_agrees(path, model, values, shown, rtol=1e-4)


@pytest.mark.slow
def test_the_layers_are_still_compared(path):
    model = trained(MODELS["mean"]())
    plain = to_onnx(model, path, optimize_for="none").layers_checked
    assert to_onnx(model, path).layers_checked >= plain - 2  # All but the two Softmax layers.
    wide = next(layer for layer in model.layers if getattr(layer, "units", 0) == 24)
    wide.bias.assign_add(np.eye(24)[0] * 0.1)
    assert f"diverges is {wide.name!r}" in verify(model, path).failures[0]


def test_with_int8_a_row_is_the_same_in_any_batch(path):
    model, ids = trained(MODELS["mean"]()), padded(np.arange(200) % 4, 0)
    assert to_onnx(model, path, ids, dtype="int8").rewrites[PACKED] == 1
    session = onnxruntime.InferenceSession(path)
    alone = [session.run(None, {"ids": row[None]})[0][0] for row in ids[:8]]
    np.testing.assert_allclose(run(path, ids[:8]), alone, atol=1e-5)
