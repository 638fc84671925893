"""Small models of the kinds that people ship, each with ways to get it slightly wrong.

A builder takes the name of a fault, or None. Every variant has the same weights in the same order.
"""

import keras
import numpy as np
from keras import layers, ops

import keras_rectifiers as kr
from exporting import Step, normal


def token_ids(rows, length, seed=0):
    """Each row has its own amount of padding."""
    rng = np.random.default_rng(seed)
    real = np.arange(length) < rng.integers(1, length + 1, (rows, 1))
    return (rng.integers(1, 50, (rows, length)) * real).astype("int32")


def shaken(model):
    for weight in model.weights:
        if "float" in weight.dtype:
            weight.assign(weight + np.random.uniform(0, 0.1, weight.shape))
    return model


def _model(shape, *steps, dtype=None):
    x = y = keras.Input(shape, dtype=dtype, name="x")
    for step in steps:
        y = step(y)
    return shaken(keras.Model(x, y))


def _act(fault, name="gelu"):
    near = {"gelu": "gelu_tanh", "silu": "gelu_sigmoid", "relu": "leaky_relu", "hard_swish": "silu"}
    return kr.get(near[name] if fault == "activation" else name)


def _epsilon(fault):
    return 1e-5 if fault == "epsilon" else 1e-3


def _pad(fault):
    return layers.ZeroPadding2D(((1, 0), (1, 0)) if fault == "padding" else ((0, 1), (0, 1)))


def _embed(fault, width=8):
    return layers.Embedding(50, width, mask_zero=fault != "mask")


def _label(x):
    return ops.argmax(x, -1)


def regression(fault=None):
    steps = [layers.Dense(16), layers.LayerNormalization(epsilon=_epsilon(fault)), _act(fault)]
    return _model((6,), *steps, layers.Dense(2), layers.Rescaling([1e5, 1e-3]))


def saturated(fault=None):
    steps = [layers.Dense(16), _act(fault, "silu"), layers.Dense(5), layers.Rescaling(1e4)]
    return _model((6,), *steps, layers.Softmax())


def image_classifier(fault=None):
    steps = [
        _pad(fault),
        layers.Conv2D(8, 3, 2),
        layers.BatchNormalization(epsilon=_epsilon(fault)),
    ]
    steps += [_act(fault, "relu"), layers.GlobalAveragePooling2D(), layers.Dense(10), _label]
    return _model((12, 12, 3), *steps)


def segmentation(fault=None):
    steps = [
        _pad(fault),
        layers.Conv2D(8, 3, 2),
        layers.GroupNormalization(2, epsilon=_epsilon(fault)),
    ]
    steps += [_act(fault, "silu"), layers.Conv2DTranspose(3, 2, 2), lambda x: x > 0.2]
    return _model((None, None, 2), *steps)


def photos(fault=None):
    steps = [layers.Resizing(10, 10), layers.Rescaling(1 / 255), _pad(fault)]
    steps += [layers.SeparableConv2D(8, 3, 2), _act(fault, "hard_swish"), layers.Flatten()]
    return _model((None, None, 3), *steps, layers.Dense(4, "softmax"), dtype="uint8")


def tagger(fault=None):
    both = layers.Bidirectional(layers.LSTM(6, return_sequences=True))
    steps = [_embed(fault), both, _act(fault, "silu"), layers.Dense(4), _label]
    return _model((7,), *steps, dtype="int32")


def sensor(fault=None):
    masking = layers.Identity() if fault == "mask" else layers.Masking(-1.0)
    steps = [masking, layers.GRU(8), layers.LayerNormalization(epsilon=_epsilon(fault))]
    return _model((None, 3), *steps, layers.Dense(1, "sigmoid"))


def encoder(fault=None, blocks=1, head=lambda x: x[:, 0]):
    ids = keras.Input((None,), dtype="int32", name="x")
    x = _embed(fault)(ids)
    for _ in range(blocks):
        for branch in (
            lambda x: layers.MultiHeadAttention(2, 4)(x, x),
            lambda x: layers.Dense(8)(_act(fault)(layers.Dense(16)(x))),
        ):
            x = layers.LayerNormalization(epsilon=_epsilon(fault))(layers.Add()([x, branch(x)]))
    return shaken(keras.Model(ids, layers.Dense(3)(head(x))))


def sentences(fault=None):
    words = layers.TextVectorization(vocabulary=[f"w{n}" for n in range(48)], standardize="lower")
    steps = [words, _embed(fault), layers.GlobalAveragePooling1D(), layers.Dense(8)]
    # Its values stay so near 0 that the two GELUs agree to 1e-7, which would be no fault.
    return _model((), *steps, _act(fault, "silu"), layers.Dense(1, "sigmoid"), dtype="string")


def recommender(fault=None):
    steps = [layers.Embedding(50, 8), layers.Flatten(), layers.Dense(16), _act(fault, "silu")]
    top = Step(lambda x: ops.top_k(x, 5)[1])
    return _model((2,), *steps, layers.Dense(100, "softmax"), top, dtype="int32")


def _text(seed):
    rows = token_ids(8, 6, seed)
    return np.array([" ".join(f"W{n}" for n in row if n) for row in rows], object)


# builder: inputs from a seed, and its faults besides wrong weights
ZOO = {
    regression: (lambda seed: normal(8, 6, seed=seed), "activation epsilon"),
    saturated: (lambda seed: normal(8, 6, seed=seed), "activation"),
    image_classifier: (lambda seed: normal(8, 12, 12, 3, seed=seed), "activation epsilon padding"),
    segmentation: (lambda seed: normal(2, 10, 14, 2, seed=seed), "activation epsilon padding"),
    photos: (
        lambda seed: (normal(2, 21, 17, 3, seed=seed) * 30 + 128).astype("uint8"),
        "activation padding",
    ),
    tagger: (lambda seed: token_ids(8, 7, seed), "activation mask"),
    sensor: (
        lambda seed: np.where(token_ids(8, 7, seed)[..., None], normal(8, 7, 3, seed=seed), -1),
        "epsilon mask",
    ),
    encoder: (lambda seed: token_ids(8, 7, seed), "activation epsilon mask"),
    sentences: (_text, "activation mask"),
    recommender: (lambda seed: token_ids(8, 2, seed), "activation"),
}
