"""The note in our ONNX files that says which value holds which layer's output.

It can only add comparisons to a check. No tolerance is read from it.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

KEY = "keras_rectifiers.layers"
CHANNELS_FIRST_KEY = "keras_rectifiers.channels_first"  # A list of inputs and outputs, as JSON.


@dataclass(frozen=True)
class View:
    """A value holds the tensor at `tap`: transposed by `perm`, then reshaped if `reshaped`.

    With a `cut`, it holds only the slice (axis, start, stop) of that tensor.
    """

    tap: str
    perm: tuple[int, ...] = ()
    reshaped: bool = False
    cut: tuple[int, ...] = ()

    def pick(self, in_keras: np.ndarray) -> np.ndarray:
        if not self.cut:
            return in_keras
        return in_keras[(slice(None),) * self.cut[0] + (slice(*self.cut[1:]),)]

    def arrange(self, in_file: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if len(self.perm) == in_file.ndim:
            in_file = in_file.transpose(self.perm)
        fits = self.reshaped and in_file.size == math.prod(shape)
        return in_file.reshape(shape) if fits else in_file


def dumps(fingerprint: str, views: Mapping[str, Sequence[View]]) -> str:
    values = {name: list(map(dataclasses.astuple, found)) for name, found in views.items()}
    return json.dumps({"model": fingerprint, "values": values}, separators=(",", ":"))


def loads(text: str, fingerprint: str) -> dict[str, list[View]]:
    """The views by the name of their value. There are none for a model of another structure."""
    try:
        note = json.loads(text)
        return {
            name: [View(tap, tuple(perm), flat, tuple(cut)) for tap, perm, flat, cut in found]
            for name, found in note["values"].items()
            if note["model"] == fingerprint
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
