"""The inputs to check on: the user's sample in batches, and seeded ones that Keras accepts."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_rectifiers.tools.inspection import intercept

from ..errors import ExportError, UsageError, gist
from ..signature import BATCH
from ..source import Source

Shapes = list[tuple[int, ...]]

_ELEMENTS_PER_SAMPLE_BATCH = 2**20
_ELEMENTS_PER_GENERATED_BATCH = 2**13
_SIZES_TO_TRY = (12, 32, 64, 128, 256, 1024)
_CONVOLUTIONS = tuple(
    layer
    for name, layer in vars(keras.layers).items()
    if re.fullmatch(r"(Depthwise|Separable)?Conv\dD", name)
)


@dataclass
class Case:
    """One batch with Keras's outputs for it. `gain` is its size relative to ordinary inputs."""

    label: str
    inputs: list[np.ndarray]
    expected: list[np.ndarray]
    generated: bool = True
    gain: float = 1.0

    @property
    def rows(self) -> int:
        return len(self.inputs[0])


def from_sample(source: Source) -> Iterator[Case]:
    """The whole sample, a batch at a time."""
    if source.sample is None:
        return
    total, fixed = len(source.sample[0]), source.signature.inputs[0].shape[0]
    per_row = sum(array[0].size for array in source.sample)
    step = fixed if isinstance(fixed, int) else min(256, _ELEMENTS_PER_SAMPLE_BATCH // per_row or 1)
    for start in range(0, total, step):
        stop = start + step if isinstance(fixed, int) else min(start + step, total)
        inputs = [array[np.arange(start, stop) % total] for array in source.sample]
        try:
            expected = source.run(inputs)
        except Exception as error:
            raise UsageError(f"Keras can't run the model on the sample: {gist(error)}") from error
        yield Case(f"sample of {total}", inputs, expected, generated=False)


def _refuse_empty(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On an image that is too small, TensorFlow's kernels return nothing, or nonsense."""
    if args and isinstance(layer, _CONVOLUTIONS):
        layer.compute_output_shape(tuple(args[0].shape))  # This does complain.
    outputs = call(*args, **kwargs)
    if any(0 in getattr(y, "shape", ()) for y in keras.tree.flatten(outputs)):
        raise ValueError(f"the input is too small for the layer {layer.name!r}")
    return outputs


class Generator:
    """Makes seeded inputs, and asks Keras which sizes and ids the model accepts."""

    def __init__(self, source: Source) -> None:
        self.source, self.specs = source, source.signature.inputs
        self.sample = None if source.sample is None else [a[:256] for a in source.sample]
        self.rng = np.random.default_rng(0)
        self.refusal: Exception | None = None
        self.shapes = self._base_shapes()
        self.id_limits = [self._id_limit(index) for index in range(len(self.specs))]

    def cases(self) -> list[Case]:
        per_row = sum(math.prod(shape[1:]) for shape in self.shapes)
        rows = min(max(_ELEMENTS_PER_GENERATED_BATCH // per_row, 2), 64)
        cases = [self._case(f"batch of {n}", self.shapes, n) for n in (rows + 1, 1)]
        for label, options in self._other_shapes():
            tried = (self._case(label, shapes, 2) for shapes in options)
            cases.append(next(filter(None, tried), None))
        if any(self._is_real(index) for index in range(len(self.specs))):
            cases += [self._case(f"values ×{g}", self.shapes, rows, g) for g in (10, 100, 10_000)]
        if self.sample is None and not any(cases):
            raise self._nothing_runs()
        return list(filter(None, cases))

    def _run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        try:
            with intercept(self.source.layers.values(), _refuse_empty):
                return self.source.run(inputs)
        except Exception as error:  # A model may refuse an input in any way it likes.
            self.refusal = error
            return None

    def _nothing_runs(self) -> ExportError:
        why = gist(self.refusal) if self.refusal else "it has a string input"
        return UsageError(f"Give a sample: Keras can't run this model on generated inputs ({why}).")

    def _plain(self, shapes: Shapes) -> list[np.ndarray]:
        if self.sample is not None:
            return [np.resize(a, shape) for a, shape in zip(self.sample, shapes, strict=True)]
        return [np.zeros(shape, spec.dtype) for shape, spec in zip(shapes, self.specs, strict=True)]

    def _base_shapes(self) -> Shapes:
        batches = [x.shape[0] if isinstance(x.shape[0], int) else 1 for x in self.specs]
        if self.sample is not None:
            return [(n, *a.shape[1:]) for n, a in zip(batches, self.sample, strict=True)]
        if any(spec.dtype == "string" for spec in self.specs):
            raise self._nothing_runs()
        for size in _SIZES_TO_TRY:
            shapes = [
                tuple(n if isinstance(n, int) else size for n in (batch, *spec.shape[1:]))
                for batch, spec in zip(batches, self.specs, strict=True)
            ]
            if not self._dynamic_axes():
                return shapes
            if sum(map(math.prod, shapes)) > 2**22:
                break
            if self._run(self._plain(shapes)) is not None:
                return shapes
        raise self._nothing_runs()

    def _dynamic_axes(self) -> list[tuple[int, int]]:
        return [
            (index, axis)
            for index, spec in enumerate(self.specs)
            for axis, size in enumerate(spec.shape)
            if axis and not isinstance(size, int)
        ]

    def _other_shapes(self) -> Iterator[tuple[str, list[Shapes]]]:
        """For each dynamic axis, shapes that change it: alone, with its peers, or with all."""
        dynamic = self._dynamic_axes()
        for index, axis in dynamic:
            size = self.shapes[index][axis]
            groups = [[(index, axis)], [pair for pair in dynamic if pair[1] == axis], dynamic]
            options = [
                [
                    tuple(new if (i, a) in group else n for a, n in enumerate(shape))
                    for i, shape in enumerate(self.shapes)
                ]
                for group in groups
                for new in (size + 3, size * 2, size // 2 or 2)
            ]
            yield f"another {self.specs[index].shape[axis]}", options

    def _id_limit(self, index: int) -> int | None:
        """The size of the table that an input indexes, or None if it indexes none."""
        dtype = self.specs[index].dtype
        embeddings = [
            x for x in self.source.layers.values() if isinstance(x, keras.layers.Embedding)
        ]
        sizes = {layer.input_dim for layer in embeddings}
        if "int" in dtype:  # Keras also lets float inputs feed an Embedding.
            sizes = {min(size, np.iinfo(dtype).max + 1) for size in sizes | {2, 10}}
        if not sizes or dtype in ("bool", "string"):
            return None

        def accepts(value: int) -> bool:
            inputs = self._plain(self.shapes)
            inputs[index] = np.full_like(inputs[index], value)
            return self._run(inputs) is not None

        if accepts(min(2 * max(sizes), np.iinfo(dtype).max) if "int" in dtype else 2 * max(sizes)):
            return None
        return next((size for size in sorted(sizes, reverse=True) if accepts(size - 1)), None)

    def _is_real(self, index: int) -> bool:
        return "float" in self.specs[index].dtype and self.id_limits[index] is None

    def _values(self, index: int, shape: tuple[int, ...], gain: float) -> np.ndarray:
        dtype, limit = self.specs[index].dtype, self.id_limits[index]
        seen = None if self.sample is None else self.sample[index]
        if self._is_real(index):
            finite = np.zeros(1) if seen is None else seen[np.isfinite(seen)].astype(float)
            mean, spread = (finite.mean(), finite.std()) if finite.any() else (0, 1)
            values = mean + gain * (spread or abs(mean)) * self.rng.standard_normal(shape)
        elif limit is not None:
            values = self.rng.integers(0, limit, shape)
            # Real sequences end in padding, which is what masks are for.
            if len(shape) == 2 and shape[1] > 1:
                values[1::2, shape[1] // 2 + 1 :] = 0
        elif dtype == "bool":
            values = self.rng.random(shape) < 0.7
        elif seen is not None and dtype != "uint8":
            values = self.rng.choice(seen.ravel(), shape)
            if dtype == "string":
                return values
            values[1::2] *= self.rng.random(values[1::2].shape) < 0.8  # It may be a mask.
        else:
            values = self.rng.integers(0, 256 if dtype == "uint8" else 10, shape)
        with np.errstate(over="ignore"):
            return values.astype(dtype)

    def _case(self, label: str, shapes: Shapes, rows: int, gain: float = 1.0) -> Case | None:
        inputs = [
            self._values(index, (rows if spec.shape[0] == BATCH else shape[0], *shape[1:]), gain)
            for index, (spec, shape) in enumerate(zip(self.specs, shapes, strict=True))
        ]
        expected = self._run(inputs)
        if expected is None:
            return None
        label = f"batch of {len(inputs[0])}" if label.startswith("batch") else label
        return Case(label, inputs, expected, gain=gain)
