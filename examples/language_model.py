"""Try ReLU in a pretrained language model: sparsity and loss before and after.

The model is Hugging Face's SmolLM2-135M-Instruct: a download of 270 MB. It needs the `hub` extra.
"""

import gc
import resource
import tempfile
import time
from pathlib import Path

import keras
import keras_hub
import numpy as np

import keras_rectifiers as kr

PRESET = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A river starts as rain on high ground. The water gathers in small streams, and the streams "
    "join one another as they run downhill. Over thousands of years the river cuts a valley into "
    "the rock, and carries sand and mud to the sea. People have always built their towns beside "
    "rivers, because they need water to drink, to grow food and to move goods from place to place."
)

ids = np.array([keras_hub.tokenizers.Tokenizer.from_preset(PRESET)(TEXT)], "int32")
inputs = {"token_ids": ids, "padding_mask": np.ones_like(ids)}


def loss(backbone):
    """The mean cross-entropy of each next token, in nats."""
    logits = backbone.token_embedding(backbone(inputs), reverse=True)
    each = keras.losses.sparse_categorical_crossentropy(
        ids[:, 1:], logits[:, :-1], from_logits=True
    )
    return float(np.mean(each))


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


model, loading = timed(keras_hub.models.Backbone.from_preset, PRESET)
swapped, swapping = timed(kr.swap_activations, model, "silu", "relu")
print(f"Loading took {loading:.1f} s, and the swap {swapping:.1f} s.\n")

before, after = (kr.activation_stats(each, inputs).values() for each in (model, swapped))
print("block  zeros with SiLU  zeros with ReLU")
for block, (silu, relu) in enumerate(zip(before, after, strict=True)):
    print(f"{block:5}  {silu.sparsity:15.1%}  {relu.sparsity:15.1%}")
print(f"\nLoss: {loss(model):.3f} with SiLU, {loss(swapped):.3f} with ReLU")

with tempfile.TemporaryDirectory() as folder:
    swapped.save(Path(folder, "relu.keras"))
    del model, swapped
    gc.collect()
    reloaded = keras.saving.load_model(Path(folder, "relu.keras"))
print(f"Loss after saving and loading: {loss(reloaded):.3f}")
print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
