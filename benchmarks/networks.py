"""The benchmark networks, and each activation as it would be written without this package."""

import functools
import importlib
import re
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import keras_rectifiers as kr
from keras_rectifiers.activations.functions import STAR_BIAS, STAR_SCALE

Make = Callable[[], Any]


def typed(formula: Callable[[Any], Any]) -> Make:
    return lambda: layers.Activation(formula)


# Keras's built-in where there is one, and otherwise the definition in keras.ops.
BASELINES: dict[str, Make] = {
    "relu": typed(keras.activations.relu),
    "leaky_relu": lambda: layers.LeakyReLU(0.01),
    "rrelu": typed(lambda x: ops.where(x > 0, x, x * (11 / 48))),
    "trec": typed(lambda x: ops.where(x > 1, x, 0)),
    "softplus": typed(keras.activations.softplus),
    "elu": typed(keras.activations.elu),
    "silu": typed(keras.activations.silu),
    "dsilu": typed(lambda x: ops.sigmoid(x) * (1 + x * (1 - ops.sigmoid(x)))),
    "eswish": typed(lambda x: 1.25 * x * ops.sigmoid(x)),
    "flatten_t_swish": typed(lambda x: ops.where(x >= 0, x * ops.sigmoid(x) - 0.2, -0.2)),
    "gelu": typed(lambda x: x * 0.5 * (1 + ops.erf(x / 2**0.5))),  # The built-in's file won't load.
    "gelu_tanh": typed(lambda x: keras.activations.gelu(x, approximate=True)),
    "gelu_sigmoid": typed(lambda x: x * ops.sigmoid(1.702 * x)),
    "prelu": lambda: SharedPReLU(keras.initializers.Constant(0.25)),
    "swish": typed(lambda x: x * ops.sigmoid(1.5 * x)),
    "squared_relu": typed(lambda x: ops.relu(x) ** 2),
    "star_relu": typed(lambda x: STAR_SCALE * ops.relu(x) ** 2 + STAR_BIAS),
    "jump_relu": typed(lambda x: ops.where(x > 0.001, x, 0)),
    "mish": typed(keras.activations.mish),
    "hard_swish": typed(keras.activations.hard_silu),
    "relu6": typed(keras.activations.relu6),
    "selu": typed(keras.activations.selu),
    "celu": typed(lambda x: ops.relu(x) + ops.exp(ops.minimum(x, 0)) - 1),  # As for GELU.
    "xielu": typed(lambda x: ops.where(x > 0, 0.8 * x * x, 0.8 * (ops.exp(x) - 1 - x)) + 0.5 * x),
    "apl": typed(lambda x: ops.relu(x) + sum(0.1 * ops.relu(b - x) for b in (-1 / 3, 1 / 3))),
    "Mixture": typed(lambda x: (ops.relu(x) + ops.elu(x) + ops.silu(x)) * (1 / 3)),
    "Maxout": lambda: layers.Lambda(lambda x: ops.maximum(x[..., ::2], x[..., 1::2])),
}
GATED = {"SwiGLU": "silu", "GEGLU": "gelu", "ReGLU": "relu"}
NAMES = [*kr.names(), *GATED, "Maxout", "Mixture"]
OPTIONS: dict[str, dict[str, Any]] = {
    "trec": {"keep_threshold": True},
    "prelu": {"axis": -1},
    "swish": {"beta_initializer": 1.5},
    "apl": {"a_initializer": 0.1},
    "Mixture": {"parts": ["relu", "elu", "silu"]},
}


class SharedPReLU(layers.PReLU):
    """Keras's PReLU with one slope per channel, whatever the rank."""

    def build(self, input_shape: Any) -> None:
        self.shared_axes = list(range(1, len(input_shape) - 1))
        super().build(input_shape)


def ours(name: str) -> Make:
    make = functools.partial(kr.get, name) if name in kr.names() else getattr(kr, name)
    return functools.partial(make, **OPTIONS.get(name, {}))


def baseline(name: str) -> Make:
    """An activation without an entry is our own layer, which Keras then exports its way."""
    if name not in GATED:
        return BASELINES.get(name) or ours(name)
    activation = baseline(GATED[name])()

    def gated(x: Any) -> Any:
        value, gate = ops.split(x, 2, axis=-1)
        return value * activation(gate)

    return lambda: layers.Lambda(gated)


def mlp(make: Make) -> Any:
    keras.utils.set_random_seed(0)  # The same weights with every activation.
    dense = [layers.Dense(size, bias_initializer="random_normal") for size in (256,) * 4 + (10,)]
    steps = [step for layer in dense[:-1] for step in (layer, make())]
    return keras.Sequential([keras.Input((256,)), *steps, dense[-1]])


def cnn(make: Make) -> Any:
    keras.utils.set_random_seed(0)
    convolutions = [layers.Conv2D(32, 3, padding="same")]
    for _ in range(3):
        convolutions += [layers.DepthwiseConv2D(3, padding="same"), layers.Conv2D(64, 1)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10)]
    steps = [step for conv in convolutions for step in (conv, layers.BatchNormalization(), make())]
    return keras.Sequential([keras.Input((64, 64, 3)), *steps, *head])


def residual(blocks: int) -> Any:
    x = y = keras.Input((32,))
    for _ in range(blocks):
        y = layers.Add()([y, layers.Dense(32, "gelu")(layers.LayerNormalization()(y))])
    return keras.Model(x, y)


def categorical(inputs: int) -> Any:
    xs = [keras.Input((), dtype="int32") for _ in range(inputs)]
    embedded = [layers.Embedding(10 + number, 4)(x) for number, x in enumerate(xs)]
    return keras.Model(xs, layers.Dense(1)(layers.Concatenate()(embedded)))


def text_classifier(words: int) -> Any:
    return keras.Sequential(
        [
            keras.Input((), dtype="string", name="text"),
            layers.TextVectorization(vocabulary=[f"word{n}" for n in range(words)]),
            layers.Embedding(words + 2, 16, mask_zero=True),
            layers.GlobalAveragePooling1D(),
            layers.Dense(16, "relu"),
            layers.Dense(1, "sigmoid"),
        ]
    )


def wide(depth: int) -> Any:
    """Each layer has a quarter of a GiB of weights."""
    dense = [layers.Dense(8192, "relu") for _ in range(depth)]
    return keras.Sequential([keras.Input((8192,)), *dense])


def self_attention(shape: tuple[int | None, ...]) -> Any:
    x = keras.Input(shape)
    return keras.Model(x, layers.MultiHeadAttention(4, 16)(x, x))


def forecaster(settings: tuple[bool, tuple[int, ...], int, int]) -> Any:
    """Stacked ReLU LSTMs, as tutorials on prices have them: from Keras 2?, units, steps, seed."""
    is_keras2, units, steps, seed = settings
    library = importlib.import_module("tf_keras" if is_keras2 else "keras")
    library.utils.set_random_seed(seed)
    model = library.Sequential([library.Input((steps, 1))])
    for number, width in enumerate(units, 1):
        model.add(library.layers.LSTM(width, "relu", return_sequences=number < len(units)))
        model.add(library.layers.Dropout(0.2))
    model.add(library.layers.Dense(1))
    return model


def long_lstm(length: int | None) -> Any:
    return keras.Sequential([keras.Input((length, 4)), layers.LSTM(16)])


def suppression(boxes: int) -> Any:
    def best(x: Any) -> Any:
        return tf.image.non_max_suppression_padded(x[..., :4], x[..., 4], 5, 0.5, 0.0, True)[0]

    step = layers.Lambda(best, output_shape=(5,))
    return keras.Sequential([keras.Input((boxes, 5)), step])


def application(name: str) -> Any:
    """An untrained network whose BatchNormalization statistics fit random images."""
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=(224, 224, 3))
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(images(2), training=True)
    return model


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(0, 255, (count, 224, 224, 3)).astype("float32")


def manual_sentences() -> list[str]:
    """A few hundred, from Python's manual, in an order that mixes its topics."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,]{40,200}\.", text)))
    return [found[n] for n in np.random.default_rng(0).permutation(len(found))]
