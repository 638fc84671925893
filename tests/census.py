"""A small model for every public Keras layer, or the reason that there is none.

`python tests/census.py` rewrites the table in docs/layers.md from these rows.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

PAGE = Path(__file__).parents[1] / "docs" / "layers.md"
PHRASES = ["apple", "Pear, pear!", "crème brûlée", "", "plum\tapple  fig"]


class Data(NamedTuple):
    """An input. None in `shape`, which has no batch axis, is a size that varies."""

    kind: str
    shape: tuple

    def symbol(self, name):
        dtype = {"id": "int32", "text": "string"}.get(self.kind, "float32")
        return keras.Input(self.shape, dtype=dtype, name=name)

    def draw(self, rng, rows, size):
        shape = (rows, *(n or size * (20 if self.kind == "sound" else 1) for n in self.shape))
        if self.kind == "text":
            return rng.choice(np.array(PHRASES, object), shape)
        if self.kind in ("real", "sound"):
            return rng.standard_normal(shape, "float32")
        top, dtype = {"id": (7, "int32"), "pixel": (256, "float32")}[self.kind]
        return rng.integers(0, top, shape).astype(dtype)


def grid(rank, size=None):
    return Data("real", (size,) * rank + (4,))


VECTOR, STEPS, SOUND = grid(0), grid(1), Data("sound", (None,))
PHOTO, IDS, TEXT = Data("pixel", (10, 12, 3)), Data("id", (None,)), Data("text", (1,))


class Row(NamedTuple):
    group: str
    step: object  # Takes the layer's class and the input tensors.
    inputs: tuple


ROWS: dict[str, Row] = {}


def rows(group, names, *inputs, args=(), step=None, **options):
    """A name with {} stands for its 1D, 2D and 3D layers, and a function for an input of each."""

    def plain(cls, *xs):
        return cls(*args, **options)(xs[0] if len(xs) == 1 else list(xs))

    for name in names.split():
        for rank in (1, 2, 3) if "{}" in name else (0,):
            if hasattr(layers, name.format(rank)):
                given = tuple(x(rank) if callable(x) else x for x in inputs)
                ROWS[name.format(rank)] = Row(group, step or plain, given)


def _masked(make, **options):
    def step(cls, ids):
        x = layers.Embedding(7, 4, mask_zero=True)(ids)
        return make(cls)(x, **options)

    return step


def _attending(*args):
    return lambda cls, x: cls(*args)(x, x, use_causal_mask=True)


def _both_ways(cls, ids):
    table = cls(7, 4)
    return table(table(ids), reverse=True)


def _equalized(cls, x):
    """Keras takes this layer for a cycle if it is called on a model's tensor directly."""
    return layers.Lambda(cls(), output_shape=x.shape[1:])(x)


group = "Core"
rows(group, "Dense TernaryDense", STEPS, args=[3])
rows(group, "EinsumDense", STEPS, args=["abc,cde->abde", (None, 3, 2)], bias_axes="e")
rows(group, "Embedding", IDS, args=[7, 3])
rows(group, "ReversibleEmbedding", IDS, step=_both_ways)
rows(group, "Identity Masking ActivityRegularization", STEPS)
rows(group, "Lambda", STEPS, args=[lambda x: x * x - 1])
rows(group, "Pipeline", STEPS, step=lambda cls, x: cls([layers.Rescaling(3), layers.ReLU()])(x))

group = "Activation"
rows(group, "Activation", STEPS, args=["gelu"])
rows(group, "ELU LeakyReLU ReLU Softmax", STEPS)
rows(group, "PReLU", VECTOR, args=["random_normal"])

group = "Convolution"
rows(group, "Conv{}D Conv{}DTranspose SeparableConv{}D", grid, args=[3, 3, 2, "same"])
rows(group, "DepthwiseConv{}D", grid, args=[2, 2, "same", 2])

group = "Pooling"
rows(group, "MaxPooling{}D AveragePooling{}D", grid, args=[3, 2, "same"])
rows(group, "GlobalMaxPooling{}D GlobalAveragePooling{}D", grid)
rows(group, "AdaptiveMaxPooling{}D AdaptiveAveragePooling{}D", lambda n: grid(n, 7), args=[3])

group = "Recurrent"
rows(group, "GRU LSTM SimpleRNN", IDS, step=_masked(lambda cls: cls(3, return_sequences=True)))
rows(group, "GRUCell LSTMCell SimpleRNNCell", IDS, step=_masked(lambda cls: layers.RNN(cls(3))))
rows(group, "RNN", IDS, step=_masked(lambda cls: cls(layers.GRUCell(3), go_backwards=True)))
rows(
    group,
    "StackedRNNCells",
    STEPS,
    step=lambda cls, x: layers.RNN(cls([layers.LSTMCell(3), layers.GRUCell(2)]))(x),
)
rows(group, "Bidirectional", IDS, step=_masked(lambda cls: cls(layers.LSTM(3))))
rows(group, "TimeDistributed", STEPS, step=lambda cls, x: cls(layers.Dense(3))(x))
rows(group, "ConvLSTM{}D", lambda n: Data("real", (None, *(3,) * n, 2)), args=[2, 2])

group = "Attention"
rows(group, "Attention AdditiveAttention", STEPS, STEPS)
rows(group, "MultiHeadAttention", STEPS, step=_attending(2, 3))
rows(group, "GroupQueryAttention", STEPS, step=_attending(3, 4, 2))

group = "Normalization"
rows(group, "BatchNormalization LayerNormalization RMSNormalization UnitNormalization", STEPS)
rows(group, "GroupNormalization", STEPS, args=[2])
rows(group, "SpectralNormalization", VECTOR, step=lambda cls, x: cls(layers.Dense(3))(x))

group = "Merging"
rows(group, "Add Average Concatenate Maximum Minimum Multiply Subtract", STEPS, STEPS)
rows(group, "Dot", STEPS, STEPS, args=[2, True])

group = "Reshaping"
rows(group, "Cropping{}D UpSampling{}D ZeroPadding{}D", lambda n: grid(n, 5))
rows(group, "Flatten", grid(2, 3))
rows(group, "Permute", STEPS, args=[(2, 1)])
rows(group, "RepeatVector", VECTOR, args=[3])
rows(group, "Reshape", STEPS, args=[(-1, 2)])

group = "Numbers and categories"
rows(group, "Normalization", VECTOR, mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])
rows(group, "Discretization", IDS, args=[[1.0, 2.5, 4.0]])
rows(group, "CategoryEncoding", IDS, args=[7, "count"])
rows(group, "IntegerLookup", IDS, vocabulary=[5, 2, 3])

group = "Text"
rows(group, "StringLookup", TEXT, vocabulary=PHRASES[:3])
rows(group, "TextVectorization", TEXT, ngrams=2, vocabulary=["pear", "crème", "plum apple"])

group = "Images"
rows(group, "Resizing", Data("pixel", (None, None, 3)), args=[6, 9, "bicubic"], antialias=True)
rows(group, "Rescaling", PHOTO, args=[1 / 127.5, -1])
rows(group, "CenterCrop", PHOTO, args=[5, 7])
rows(group, "AutoContrast", PHOTO)

group = "Sound"
rows(group, "MelSpectrogram", SOUND, args=[32, 8], num_mel_bins=6)
rows(group, "STFTSpectrogram", Data("sound", (None, 1)), args=["magnitude", 16, 8])

group = "Noise and augmentation, as at inference"
rows(group, "AlphaDropout Dropout GaussianDropout GaussianNoise", STEPS, args=[0.5])
rows(group, "SpatialDropout{}D", grid, args=[0.5])
rows(group, "AugMix CutMix MixUp Mosaic RandAugment Solarization", PHOTO)
rows(group, "Equalization", PHOTO, step=_equalized)
rows(group, "ContrastLimitedAdaptiveHistogramEqualization", PHOTO)
rows(group, "RandomColorJitter RandomElasticTransform RandomErasing RandomFlip", PHOTO)
rows(group, "RandomGaussianBlur RandomGrayscale RandomInvert RandomPerspective", PHOTO)
rows(group, "RandomBrightness RandomColorDegeneration RandomContrast RandomHue", PHOTO, args=[0.3])
rows(group, "RandomRotation RandomSaturation RandomSharpness RandomShear", PHOTO, args=[0.3])
rows(group, "RandomTranslation RandomZoom", PHOTO, args=[0.2, 0.2])
rows(group, "RandomPosterization", PHOTO, args=[4])
rows(group, "RandomCrop", PHOTO, args=[6, 8])
rows(group, "MaxNumBoundingBoxes", PHOTO, args=[3])

rows("Hashing, of integers", "Hashing", Data("id", (1,)), args=[5])
rows("Hashing, of integers", "HashedCrossing", Data("id", (1,)), Data("id", (1,)), args=[5])

NO_ROW = {
    "InputLayer Layer Wrapper": "They compute nothing of their own.",
    "FlaxLayer JaxLayer TorchModuleWrapper": "They hold other frameworks' code, and are untested.",
    "TFSMLayer": "It holds a SavedModel, and is untested. Export that folder itself.",
}


def public_layers():
    found = (getattr(layers, name) for name in dir(layers))
    return {cls for cls in found if isinstance(cls, type) and issubclass(cls, layers.Layer)}


def build(name):
    row = ROWS[name]
    xs = [data.symbol(f"x{number}") for number, data in enumerate(row.inputs)]
    return keras.Model(xs if len(xs) > 1 else xs[0], row.step(getattr(layers, name), *xs))


def tables():
    groups = defaultdict(list)
    for name, row in ROWS.items():
        groups[row.group].append(name)

    def listed(names):
        return ", ".join(f"`{name}`" for name in sorted(names))

    lines = ["| Kind | Layers that export |", "|---|---|"]
    lines += [f"| {group} | {listed(names)} |" for group, names in groups.items()]
    lines += ["", "| The rest | Why |", "|---|---|"]
    lines += [f"| {listed(names.split())} | {why} |" for names, why in NO_ROW.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    before, _, rest = PAGE.read_text().partition("| Kind |")
    PAGE.write_text(before + tables() + rest[rest.index("\n## ") :])
