"""The rules for Keras 2's layers, which are those for Keras 3's but for how RNNs are called."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_keras import layers

from ...aliases import Layer, TfTensor
from ...capture.trace import Rules
from . import convolution, normalization, recurrent, text


def _recurrent(
    rule: Callable[..., Any],
    layer: Layer,
    inputs: TfTensor,
    *,
    mask: TfTensor = None,
    training: Any = None,
    initial_state: TfTensor = None,
    constants: Any = None,
) -> Any:
    if isinstance(inputs, list):  # A functional model passes the state along with the sequences.
        inputs, *state = inputs
        initial_state = state or initial_state
    if constants or not isinstance(inputs, tf.Tensor):
        return NotImplemented
    mask = tf.nest.flatten(mask)[0]
    rnn: Layer = getattr(layer, "forward_layer", layer)

    def swap(x: TfTensor) -> Any:
        is_needed = rnn.time_major and x is not None
        return tf.transpose(x, [1, 0, *range(2, len(x.shape))]) if is_needed else x

    results = rule(layer, swap(inputs), initial_state, swap(mask), training)
    if results is NotImplemented:
        return results
    outputs = [swap(y) if len(y.shape) == 3 else y for y in tf.nest.flatten(results)]
    return outputs if len(outputs) > 1 else outputs[0]


def _of(names: tuple[str, ...], rule: Callable[..., Any]) -> Rules:
    return {getattr(layers, name): rule for name in names}


RULES: Rules = {
    layers.Bidirectional: functools.partial(_recurrent, recurrent.bidirectional),
    layers.LayerNormalization: normalization.layer,
    layers.TextVectorization: text.vectorization,
    layers.UpSampling2D: convolution.up_sampling,
    **_of(recurrent.ONE_WAY, functools.partial(_recurrent, recurrent.one_way)),
    **_of(convolution.DILATABLE, convolution.dilated),
    **_of(convolution.TRANSPOSED, convolution.transposed),
}
