"""Which of a file's inputs and outputs stand for which of the model's."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import gist
from ..report import TensorInfo
from ..source import Source
from .files import File


class Mismatch(Exception):
    """The file can't be fed, or read, as the model is."""


class Pairing:
    """Runs a file with the model's order of inputs and outputs: by name, else by position."""

    def __init__(self, source: Source, file: File) -> None:
        self.file = file
        # A file may keep a batch size that the model itself declares.
        batch = source.signature.declared_batch
        self._fixed_batch = batch if file.inputs and file.inputs[0].shape[:1] == (batch,) else None
        self._inputs = _match("inputs", [x.name for x in source.signature.inputs], file.inputs)
        self.outputs = _match("outputs", source.output_names, file.outputs)
        listed = not isinstance(source.output_structure, Mapping)
        if listed and file.format == "ONNX" and self.outputs != file.outputs:
            raise Mismatch(
                f"The outputs are in another order: the model returns {source.output_names}, "
                f"and the file {[y.name for y in file.outputs]}."
            )
        for ours, theirs in zip(source.signature.inputs, self._inputs, strict=True):
            if ("float" in ours.dtype) != ("float" in theirs.dtype):
                raise Mismatch(f"The model takes {ours}, and the file takes {theirs}.")

    def feed(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        pairs = zip(self._inputs, inputs, strict=True)
        with np.errstate(over="ignore"):
            return {s.name: x if s.dtype == "string" else np.asarray(x, s.dtype) for s, x in pairs}

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows, step = len(inputs[0]), self._fixed_batch
        if step is None or step == rows:
            return self._run_batch(inputs)
        batches = [np.arange(start, start + step) % rows for start in range(0, rows, step)]
        results = [self._run_batch([x[batch] for x in inputs]) for batch in batches]
        return [np.concatenate(parts)[:rows] for parts in zip(*results, strict=True)]

    def _run_batch(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            results = self.file.run(self.feed(inputs))
        except Exception as error:
            shapes = ", ".join(str(list(x.shape)) for x in inputs)
            message = f"The file fails on inputs of shape {shapes}, which Keras accepts"
            raise Mismatch(f"{message}: {gist(error)}") from error
        return [results[self.file.outputs.index(spec)] for spec in self.outputs]


def _match(what: str, names: list[str], tensors: list[TensorInfo]) -> list[TensorInfo]:
    by_name = {tensor.name: tensor for tensor in tensors}
    if len(names) != len(tensors):
        raise Mismatch(f"The model has the {what} {names}, and the file has {list(by_name)}.")
    return [by_name[name] for name in names] if by_name.keys() == set(names) else tensors
