"""Real architectures, each in Keras and in PyTorch. The weights differ, and don't affect speed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import torch
import torchvision
from keras import layers
from torch import nn

import networks

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Twins:
    """`inputs(batch, length)` gives the same arrays for both sides, by name."""

    keras_model: Callable[[], Any]
    torch_model: Callable[[], nn.Module]
    inputs: Callable[..., dict[str, np.ndarray]]
    sizes: list[tuple[int, ...]]
    is_image: bool = False
    optimize_for: str = "cpu"


def ids(batch: int, length: int) -> dict[str, np.ndarray]:
    """No padding, which would let a masked layer skip work that PyTorch's does."""
    return {"ids": np.random.default_rng(0).integers(1, 5000, (batch, length), "int32")}


def features(batch: int, length: int) -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(0).standard_normal((batch, length, 16), "float32")}


def tokens(batch: int, length: int) -> dict[str, np.ndarray]:
    (words,) = ids(batch, length).values()
    return {"token_ids": words, "padding_mask": np.ones_like(words), "segment_ids": 0 * words}


def padded_tokens(batch: int, length: int, real: int) -> dict[str, np.ndarray]:
    """Each row has `real` tokens before its padding."""
    return _cut_to(tokens(batch, length), np.full(batch, real))


def sentences(batch: int, length: int) -> dict[str, np.ndarray]:
    """Lengths that are log-normal around a third of the longest, which is `length`."""
    lengths = np.random.default_rng(0).lognormal(np.log(length / 3), 0.5, batch).clip(4, length)
    return _cut_to(tokens(batch, length), np.append(lengths[1:].round(), length))


def _cut_to(feed: dict[str, np.ndarray], lengths: np.ndarray) -> dict[str, np.ndarray]:
    return {k: x * (np.arange(x.shape[1]) < lengths[:, None]) for k, x in feed.items()}


def pictures(*shape: int) -> Callable[[int], dict[str, np.ndarray]]:
    return lambda batch: {"image": np.random.default_rng(0).random((batch, *shape), "float32")}


def keras_bilstm() -> Any:
    steps = [layers.Embedding(5000, 64, mask_zero=True), layers.Bidirectional(layers.LSTM(64))]
    return keras.Sequential(
        [keras.Input((None,), dtype="int32", name="ids"), *steps, layers.Dense(2)]
    )


class BiLSTM(nn.Module):
    """With no mask."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(5000, 64), nn.Linear(128, 2)
        self.lstm = nn.LSTM(64, 64, batch_first=True, bidirectional=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        _, (last, _) = self.lstm(self.embed(ids))
        return self.head(torch.cat([last[0], last[1]], -1))


def keras_gru() -> Any:
    steps = [layers.GRU(64, return_sequences=True), layers.GRU(64), layers.Dense(2)]
    return keras.Sequential([keras.Input((None, 16), name="x"), *steps])


class GRU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(16, 64, 2, batch_first=True), nn.Linear(64, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(x)[1][-1])


def keras_encoder() -> Any:
    words = keras.Input((None,), dtype="int32", name="ids")
    x = layers.Embedding(5000, 128, mask_zero=True)(words)
    for _ in range(4):
        x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(4, 32)(x, x)]))
        wide = layers.Dense(512, "gelu")(x)
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dense(128)(wide)]))
    return keras.Model(words, layers.Dense(2)(x[:, 0]))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(128, 128) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
        self.first, self.second = nn.LayerNorm(128), nn.LayerNorm(128)

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            f(x).unflatten(2, (4, 32)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        mixed = (q @ k.transpose(2, 3) * 32**-0.5 + bias).softmax(-1) @ v
        x = self.first(x + self.out(mixed.transpose(1, 2).flatten(2)))
        return self.second(x + self.feed(x))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(5000, 128), nn.Linear(128, 2)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x, bias = self.embed(ids), torch.where(ids == 0, -1e9, 0.0)[:, None, None]
        for block in self.blocks:
            x = block(x, bias)
        return self.head(x[:, 0])


def keras_minilm() -> Any:
    import keras_hub

    return keras_hub.models.BertBackbone.from_preset(f"hf://{MINILM}")


class MiniLM(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.bert = transformers.BertModel.from_pretrained(MINILM, attn_implementation="eager")

    def forward(self, token_ids: Any, padding_mask: Any, segment_ids: Any) -> Any:
        return self.bert(token_ids, padding_mask, segment_ids, return_dict=False)


def keras_embedder() -> Any:
    import keras_hub

    return keras_hub.models.BertTextEmbedder(keras_minilm())


class Embedder(MiniLM):
    def forward(self, token_ids: Any, padding_mask: Any, segment_ids: Any) -> Any:
        states, _ = super().forward(token_ids, padding_mask, segment_ids)
        mean = (states * padding_mask[..., None]).sum(1) / padding_mask.sum(1, keepdim=True)
        return nn.functional.normalize(mean)


def keras_classifier() -> Any:
    import keras_hub

    return keras_hub.models.BertTextClassifier(keras_minilm(), 2)


class Classifier(MiniLM):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(384, 2)

    def forward(self, token_ids: Any, padding_mask: Any, segment_ids: Any) -> Any:
        return self.head(super().forward(token_ids, padding_mask, segment_ids)[1])


def keras_decoder() -> Any:
    x = image = keras.Input((8, 8, 256))
    for filters in (128, 64, 32):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(layers.UpSampling2D()(x))
    return keras.Model(image, layers.Conv2D(3, 3, padding="same")(x))


def torch_decoder() -> nn.Module:
    steps = [
        step
        for depth in (256, 128, 64)
        for step in (nn.Upsample(scale_factor=2), nn.Conv2d(depth, depth // 2, 3, 1, 1), nn.ReLU())
    ]
    return nn.Sequential(*steps, nn.Conv2d(32, 3, 3, 1, 1))


def keras_unet() -> Any:
    def twice(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    x = image = keras.Input((128, 128, 3))
    skips = []
    for filters in (64, 128, 256):
        skips.append(twice(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = twice(x, 512)
    for skip in reversed(skips):
        x = twice(layers.Concatenate()([layers.UpSampling2D()(x), skip]), skip.shape[-1])
    return keras.Model(image, layers.Conv2D(2, 1)(x))


class UNet(nn.Module):
    def __init__(self) -> None:
        def twice(depth: int, filters: int) -> nn.Module:
            first, second = (nn.Conv2d(n, filters, 3, 1, 1) for n in (depth, filters))
            return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

        super().__init__()
        self.down = nn.ModuleList(map(twice, (3, 64, 128), (64, 128, 256)))
        self.up = nn.ModuleList(twice(3 * filters, filters) for filters in (256, 128, 64))
        self.bottom, self.head = twice(256, 512), nn.Conv2d(64, 2, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x, skips = image, []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for block in self.up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


def application(name: str, torch_name: str) -> Twins:
    return Twins(
        lambda: networks.application(name),
        lambda: nn.Sequential(getattr(torchvision.models, torch_name)(), nn.Softmax(-1)),
        lambda batch: {"image": networks.images(batch)},
        [(1,)],
        is_image=True,
    )


TWINS = {
    "Masked BiLSTM": Twins(keras_bilstm, BiLSTM, ids, [(1, 64), (32, 64)]),
    "GRU": Twins(keras_gru, GRU, features, [(1, 64), (32, 64)]),
    "Encoder": Twins(keras_encoder, Encoder, ids, [(1, 32), (8, 128)]),
    "MiniLM": Twins(keras_minilm, MiniLM, tokens, [(1, 16), (8, 128)]),
    "EfficientNetB0": application("EfficientNetB0", "efficientnet_b0"),
    "ConvNeXtTiny": application("ConvNeXtTiny", "convnext_tiny"),
    "MobileNetV3Small": application("MobileNetV3Small", "mobilenet_v3_small"),
    "MiniLM embeddings": Twins(keras_embedder, Embedder, sentences, [(16, 59), (4, 200)]),
    "MiniLM classifier": Twins(
        keras_classifier, Classifier, padded_tokens, [(1, 512, 24), (1, 24, 24), (8, 128, 128)]
    ),
    "Decoder": Twins(keras_decoder, torch_decoder, pictures(8, 8, 256), [(1,), (8,)], True),
    "ResNet50": application("ResNet50", "resnet50"),
    "VGG16's convolutions": Twins(
        lambda: keras.applications.VGG16(False, None, input_shape=(224, 224, 3)),
        lambda: torchvision.models.vgg16().features,
        pictures(224, 224, 3),
        [(1,)],
        is_image=True,
        optimize_for="throughput",
    ),
    "U-Net": Twins(keras_unet, UNet, pictures(128, 128, 3), [(1,)], True, "throughput"),
}
