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


def ids(batch: int, length: int) -> dict[str, np.ndarray]:
    """No padding, which would let a masked layer skip work that PyTorch's does."""
    return {"ids": np.random.default_rng(0).integers(1, 5000, (batch, length), "int32")}


def features(batch: int, length: int) -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(0).standard_normal((batch, length, 16), "float32")}


def tokens(batch: int, length: int) -> dict[str, np.ndarray]:
    (words,) = ids(batch, length).values()
    return {"token_ids": words, "padding_mask": np.ones_like(words), "segment_ids": 0 * words}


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
}
