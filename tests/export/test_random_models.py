"""Seeded random models export, and agree with `predict` at sizes that no check gave them."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
from exporting import assert_agrees, normal, trained
from keras_rectifiers_export import to_onnx
from zoo import token_ids


def pick(rng, options):
    return options[rng.integers(len(options))]


def any_rank(rng, x):
    width = x.shape[-1]
    return [
        lambda: layers.Dense(int(rng.integers(2, 7)))(x),
        lambda: kr.get(pick(rng, [n for n in kr.names() if n != "jump_relu"]))(x),
        lambda: layers.BatchNormalization()(x),
        lambda: layers.LayerNormalization(epsilon=0.1)(x),
        lambda: layers.Add()([x, layers.Dense(width, "tanh")(x)]),
        lambda: layers.Multiply()([x, layers.Dense(width, "sigmoid")(x)]),
        lambda: layers.Concatenate()([x, layers.Rescaling(0.5, 0.1)(x)]),
        lambda: x - ops.mean(x, 1, keepdims=True),
    ]


def on_sequences(rng, x):
    rnn = pick(rng, [layers.LSTM, layers.GRU, layers.SimpleRNN])
    return [
        lambda: layers.Conv1D(4, 3, padding="causal", dilation_rate=int(rng.integers(1, 3)))(x),
        lambda: layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=bool(rng.integers(2))),
        lambda: rnn(3, return_sequences=True, go_backwards=bool(rng.integers(2)))(x),
        lambda: layers.Bidirectional(rnn(2, return_sequences=True))(x),
        lambda: ops.cumsum(x, 1) / 8,
    ]


def on_images(rng, x):
    window = (int(rng.integers(1, 4)), int(rng.integers(1, 3)), "same")
    return [
        lambda: layers.Conv2D(4, *window)(x),
        lambda: layers.SeparableConv2D(3, *window)(x),
        lambda: layers.Conv2DTranspose(2, *window)(x),
        lambda: pick(rng, [layers.MaxPooling2D, layers.AveragePooling2D])(*window)(x),
        lambda: layers.UpSampling2D(interpolation=pick(rng, ["nearest", "bilinear"]))(x),
        lambda: layers.ZeroPadding2D(((1, 0), (0, 2)))(x),
    ]


def random_model(seed):
    """With a function that makes an input of a batch size and a length."""
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    if seed % 3 == 0:
        inputs = keras.Input((None,), dtype="int32")
        x, draw = layers.Embedding(50, 4, mask_zero=True)(inputs), token_ids
    elif seed % 3 == 1:
        inputs = x = keras.Input((None, 3))
        draw = lambda rows, size: normal(rows, size, 3)  # noqa: E731
    else:
        inputs = x = keras.Input((None, None, 2))
        draw = lambda rows, size: normal(rows, size, size // 2 + 3, 2)  # noqa: E731
    for _ in range(rng.integers(2, 6)):
        own = on_images if len(x.shape) == 4 else on_sequences
        x = pick(rng, pick(rng, [any_rank, own])(rng, x))()
    head = pick(rng, [lambda x: x, lambda x: x[:, -1], lambda x: ops.max(x, 1)])
    return trained(keras.Model(inputs, layers.Dense(2)(head(x)))), draw


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 30))]
)
def test_a_random_model(seed, path):
    model, draw = random_model(seed)
    assert not to_onnx(model, path).inconclusive
    for rows, size in ((5, 4), (1, 19), (3, 41)):
        assert_agrees(path, model, draw(rows, size), rtol=1e-4)
