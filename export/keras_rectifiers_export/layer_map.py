"""The note in our ONNX files that says which value holds which layer's output.

It can only add comparisons to a check. No tolerance is read from it.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

KEY = "keras_rectifiers.layers"


class Tap(NamedTuple):
    """A place where a file can be compared with the model.

    It is output `number` of the `total` that a layer gives, or with a `kind` such as "Softmax",
    the input of such an op inside the layer. `layer` counts the model's layers.
    """

    layer: int
    kind: str
    number: int
    total: int

    @property
    def is_draw(self) -> bool:
        return self.kind in ("categorical", "integer", "normal", "uniform")

    def __str__(self) -> str:
        return f"{self.layer}:{self.kind}:{self.number}/{self.total}"

    @classmethod
    def parse(cls, text: str) -> "Tap":
        layer, kind, number, total = re.split("[:/]", text)
        return cls(int(layer), kind, int(number), int(total))


@dataclass(frozen=True)
class Mark:
    """A value holds the tensor at `tap`: transposed by `perm`, then reshaped if `reshaped`.

    With a `cut`, it holds only the slice (axis, start, stop) of that tensor, and with `steps` only
    one element in that many along each axis. With `places`, it is a list of that tensor's rows, and
    the value at `places_tap(places)` says which: either by a flag for each position that is in
    the list, or by each position's number in it.
    """

    tap: Tap
    perm: tuple[int, ...] = ()
    reshaped: bool = False
    cut: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    places: int | None = None

    def pick(self, in_keras: np.ndarray) -> np.ndarray:
        if self.steps:
            in_keras = in_keras[tuple(slice(None, None, step) for step in self.steps)]
        if not self.cut:
            return in_keras
        return in_keras[(slice(None),) * self.cut[0] + (slice(*self.cut[1:]),)]

    def arrange(self, in_file: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if len(self.perm) == in_file.ndim:
            in_file = in_file.transpose(self.perm)
        fits = self.reshaped and in_file.size == math.prod(shape)
        return in_file.reshape(shape) if fits else in_file

    @staticmethod
    def spread(rows: np.ndarray, places: np.ndarray, in_keras: np.ndarray) -> np.ndarray:
        """The whole tensor from a list of rows. Those that the file leaves out are Keras's."""
        if places.dtype != bool:
            return rows.reshape(-1, in_keras.shape[-1])[places]
        whole = in_keras.copy()
        whole[places] = rows.reshape(whole[places].shape)
        return whole


def places_tap(number: int) -> Tap:
    return Tap(-1, "places", number, 0)


def dumps(fingerprint: str, marked: Mapping[str, Sequence[Mark]]) -> str:
    values = {
        name: [(str(m.tap), m.perm, m.reshaped, m.cut, m.steps, m.places) for m in found]
        for name, found in marked.items()
    }
    return json.dumps({"model": fingerprint, "values": values}, separators=(",", ":"))


def _mark(tap: str, *fields: Any) -> Mark:
    settings: list[Any] = [tuple(x) if isinstance(x, list) else x for x in fields]
    return Mark(Tap.parse(tap), *settings)


def loads(text: str, fingerprint: str) -> dict[str, list[Mark]]:
    """The marks by the name of their value. There are none for a model of another structure."""
    try:
        note = json.loads(text)
        return {
            name: [_mark(*fields) for fields in found]
            for name, found in note["values"].items()
            if note["model"] == fingerprint
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
