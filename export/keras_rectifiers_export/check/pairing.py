"""Which of a file's inputs and outputs stand for which of the model's."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..errors import gist
from ..findings import Finding
from ..inputs.signature import identifiers
from ..report import TensorInfo
from .reference import Reference
from .runners import File, blamed_layer, given_name

Result = TypeVar("Result")


class FailedToRun(Finding):
    """The file gives an error, and no answer."""


class Pairing:
    """Runs a file with the model's order of inputs and outputs: by name, else by position."""

    def __init__(self, reference: Reference, file: File, channels_first: Collection[str]) -> None:
        self.file, signature = file, reference.subject.signature
        # A file may keep a batch size that the model itself declares.
        batch = signature.declared_batch
        self._state, self._takes_empty = reference.cases[0].trace.state, reference.has_empty_inputs
        inputs, self._state_inputs = _parted(file.inputs, len(self._state))
        outputs, self._state_outputs = _parted(file.outputs, len(self._state))
        is_kept = all(x.shape[:1] == (batch,) for x in inputs)
        self.fixed_batch = batch if is_kept else None
        if len(file.inputs) < len(signature.inputs) + len(self._state) and self._state:
            raise Finding(
                f"The model carries the state {[x.input for x in self._state]} from call to call, "
                "and the file has no inputs for it."
            )
        self.can_cut_batches = not any(isinstance(x.shape[0], int) for x in inputs if x.shape)
        names = [x.name for x in signature.inputs]
        self._inputs = _match("inputs", names, inputs)
        self._outputs = _match("outputs", reference.output_names, outputs)
        self.renamed = {a: b.name for a, b in zip(names, self._inputs, strict=True) if a != b.name}
        self._moved_in = [name in channels_first for name in names]
        self._moved_out = [name in channels_first for name in reference.output_names]
        listed = not isinstance(reference.cases[0].trace.structure, Mapping)
        if listed and file.format == "ONNX" and self._outputs != outputs:
            raise Finding(
                f"The outputs are in another order: the model returns {reference.output_names}, "
                f"and the file {[y.name for y in file.outputs]}."
            )
        for ours, theirs in zip(signature.inputs, self._inputs, strict=True):
            loses_fractions = "float" in ours.dtype and "float" not in theirs.dtype
            if loses_fractions or (ours.dtype == "string") != (theirs.dtype == "string"):
                raise Finding(f"The model takes {ours}, and the file takes {theirs}.")

    def feed(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        feed = {}
        for spec, x, moved in zip(self._inputs, inputs, self._moved_in, strict=True):
            with np.errstate(over="ignore"):
                x = np.asarray(x, object if spec.dtype == "string" else spec.dtype)
            feed[spec.name] = np.ascontiguousarray(np.moveaxis(x, -1, 1) if moved else x)
        for spec, state in zip(self._state_inputs, self._state, strict=True):
            feed[spec.name] = np.asarray(state.start, spec.dtype)
        return feed | {given_name(k): x for k, x in self.file.replacements(inputs).items()}

    def guarded(
        self, run: Callable[[dict[str, np.ndarray]], Result], inputs: Sequence[np.ndarray]
    ) -> Result:
        try:
            return run(self.feed(inputs))
        except Exception as error:
            shapes = ", ".join(str(list(x.shape)) for x in inputs)
            where = f" in the layer {layer!r}" if (layer := blamed_layer(error)) else ""
            raise FailedToRun(
                f"The file fails{where} on inputs of shape {shapes}, which Keras "
                f"accepts: {gist(error)}",
                layer=layer,
            ) from error

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows, step = len(inputs[0]), self.fixed_batch
        if step is None or step == rows or not rows:
            return self._run_batch(inputs)
        batches = [np.arange(start, start + step) % rows for start in range(0, rows, step)]
        results = [self._run_batch([x[batch] for x in inputs]) for batch in batches]
        return [np.concatenate(parts)[:rows] for parts in zip(*results, strict=True)]

    def _run_batch(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.run_from([x.start for x in self._state], inputs)[: len(self._outputs)]

    def run_from(
        self, state: Sequence[np.ndarray], inputs: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """The outputs, and then the new state."""
        pairs = zip(self._state_inputs, state, strict=True)
        carried = {spec.name: np.asarray(x, spec.dtype) for spec, x in pairs}
        may_crash = not self._takes_empty and not all(x.size for x in inputs)
        results = self.guarded(lambda feed: self.file.run(feed | carried, may_crash), inputs)
        ordered = [
            np.asarray(results[self.file.outputs.index(spec)])
            for spec in (*self._outputs, *self._state_outputs)
        ]
        pairs_out = itertools.zip_longest(ordered, self._moved_out)
        return [np.moveaxis(y, 1, -1) if is_moved else y for y, is_moved in pairs_out]


def _parted(tensors: list[TensorInfo], count: int) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """The model's own, and the `count` of its state that follow them."""
    return tensors[: len(tensors) - count], tensors[len(tensors) - count :]


def _match(what: str, names: list[str], tensors: list[TensorInfo]) -> list[TensorInfo]:
    by_name = {tensor.name: tensor for tensor in tensors}
    if len(names) != len(tensors):
        raise Finding(f"The model has the {what} {names}, and the file has {list(by_name)}.")
    for spelled in (names, identifiers(names)):
        if by_name.keys() == set(spelled):
            return [by_name[name] for name in spelled]
    return tensors
