"""Seeded values for one input, chosen by what the model does with it."""

import math
from typing import Literal

import numpy as np

from ..inputs.domains import Domain

Style = Literal["ordinary", "tame", "edges", "negative", "missing", "every row"]

_STRANGE_WORDS = ["zzyzx", "Ünknown", "naïve", "東京", "q7", "[UNK]"]
_MARKS = ["", "", "", ",", ".", "!?", "'s", "-", "\t", "\n", "  ", "(", "\\"]


class Values:
    def __init__(self, dtype: str, domain: Domain, seen: np.ndarray | None, seed: int) -> None:
        self.dtype, self.domain, self.seen = dtype, domain, seen
        self.rng = np.random.default_rng(seed)
        self.is_real = "float" in dtype and not domain.rows and not domain.keys
        self.rows = min(domain.rows, default=None)
        if self.rows and "int" in dtype:
            self.rows = min(self.rows, np.iinfo(dtype).max + 1)

    def has(self, style: Style) -> bool:
        """Whether the style gives this input anything that ordinary values don't."""
        if style == "edges":
            return bool(self.domain.constants or self.domain.keys or self.rows)
        if style == "negative":
            return self.dtype.startswith("int") and self.domain.takes_negatives
        return self.is_real and self.domain.is_guarded if style == "missing" else bool(self.rows)

    def draw(self, shape: tuple[int, ...], style: Style, gain: float = 1.0) -> np.ndarray:
        style = style if style == "tame" or self.has(style) else "ordinary"
        if self.dtype == "string":
            return self._text(shape, style)
        if self.dtype == "bool":
            return self.rng.random(shape) < 0.7
        values = self._reals(shape, gain) if self.is_real else self._whole(shape, style)
        if style in ("edges", "missing"):
            self._sprinkle(values, self._edges() if style == "edges" else np.array([np.nan]))
        with np.errstate(over="ignore"):
            return values.astype(self.dtype)

    def _reals(self, shape: tuple[int, ...], gain: float) -> np.ndarray:
        seen = self.seen
        finite = np.zeros(1) if seen is None else seen[np.isfinite(seen)].astype(float)
        mean, spread = (finite.mean(), finite.std()) if finite.any() else (0, 1)
        return mean + gain * (spread or abs(mean)) * self.rng.standard_normal(shape)

    def _whole(self, shape: tuple[int, ...], style: Style) -> np.ndarray:
        if style == "negative":
            return self.rng.integers(-(self.rows or 20), self.rows or 20, shape)
        if style == "every row":
            return np.arange(math.prod(shape)).reshape(shape) % (self.rows or 1)
        if self.domain.keys:
            values = self._known(shape)
            return values + (self.rng.random(shape) < 0.2) * (style != "tame")
        if self.rows and style == "tame":  # The table may be another input, and have one row.
            return np.zeros(shape, int)
        if self.rows:
            values = self.rng.integers(0, self.rows, shape)
            if len(shape) == 2 and shape[1] > 1:  # Real sequences end in padding.
                values[1::2, shape[1] // 2 + 1 :] = 0
            return values
        if self.seen is not None and self.dtype != "uint8":
            values = self.rng.choice(self.seen.ravel(), shape)
            values[1::2] *= (self.rng.random(values[1::2].shape) < 0.8) | (style == "tame")
            return values
        if style == "tame":
            return np.ones(shape, int)
        return self.rng.integers(0, 256 if self.dtype == "uint8" else 10, shape)

    def _known(self, shape: tuple[int, ...]) -> np.ndarray:
        keys = [keys for keys in self.domain.keys if keys.size]
        return (
            self.rng.choice(keys[self.rng.integers(len(keys))], shape)
            if keys
            else np.zeros(shape, int)
        )

    def _edges(self) -> np.ndarray:
        """The ends of each table, and the compared constants with their neighbours."""
        constants = [c for c in sorted(self.domain.constants) if abs(c) < 1e30]
        if self.is_real:
            exact = np.array(constants or [0]).astype(self.dtype)
            # Not the very next number after 0, which is subnormal: TensorFlow reads that as 0.
            step = np.maximum(np.abs(np.spacing(exact)), 1e-20)
            return np.concatenate([exact + step, exact - step, exact, exact])
        edges = {round(c) + step for c in constants for step in (-1, 0, 1)}
        edges |= {int(key) for keys in self.domain.keys for key in (*keys[:1], *keys[-1:])}
        low, high = (
            (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
            if "int" in self.dtype
            else (0, 2**24)
        )
        if self.rows:
            edges |= {0, self.rows - 1, self.rows}
            low, high = 0, min(high, self.rows - (not self.domain.takes_too_large))
        return np.array([n for n in sorted(edges) if low <= n <= high] or [0])

    def _sprinkle(self, values: np.ndarray, special: np.ndarray) -> None:
        """In single places, in whole vectors as masks need, and each of them at least once."""
        for shape in (values.shape, (*values.shape[:-1], 1)):
            chosen = self.rng.random(shape) < 0.15
            values[...] = np.where(chosen, self.rng.choice(special, shape), values)
        count = min(special.size, values.size)
        values.flat[self.rng.choice(values.size, count, replace=False)] = special[::-1][:count]

    def _text(self, shape: tuple[int, ...], style: Style) -> np.ndarray:
        def word() -> str:
            if style != "tame" and self.rng.random() < 0.2:
                return str(self.rng.choice([*_STRANGE_WORDS, ""]))
            if any(keys.size for keys in self.domain.keys):
                return self._known((1,))[0].decode(errors="replace")
            return "word" if self.seen is None else self.rng.choice(self.seen.ravel())

        def sentence() -> str:
            words = [word() for _ in range(self.rng.integers(style == "tame", 12))]
            if style == "tame":
                return " ".join(words)
            cased = (w.title() if self.rng.random() < 0.3 else w for w in words)
            return " ".join(w + self.rng.choice(_MARKS) for w in cased)

        make = sentence if self.domain.is_split else word
        texts = np.array([make() for _ in range(math.prod(shape))], object)
        if style == "edges":
            ends = [
                key.decode(errors="replace")
                for keys in self.domain.keys
                for key in (*keys[-1:], *keys[:1])
            ]
            texts[: len(ends) + 1] = [*ends, ""][: texts.size]
        return texts.reshape(shape)
