"""The layers that have a better ONNX form than their ops give, by their exact class.

A rule runs while the model is traced, with the arguments of the layer's `call`.
"""

from keras import layers

from ...capture.trace import Rules
from . import convolution, normalization, recurrent, text

RULES: Rules = {
    layers.Bidirectional: recurrent.bidirectional,
    layers.GRU: recurrent.one_way,
    layers.LSTM: recurrent.one_way,
    layers.SimpleRNN: recurrent.one_way,
    layers.RNN: recurrent.one_way,
    layers.GroupNormalization: normalization.group,
    layers.LayerNormalization: normalization.layer,
    layers.TextVectorization: text.vectorization,
    layers.UpSampling2D: convolution.up_sampling,
    **dict.fromkeys(convolution.DILATABLE, convolution.dilated),
    **dict.fromkeys(convolution.TRANSPOSED, convolution.transposed),
}
