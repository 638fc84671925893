"""Comparing an ONNX file with its model layer by layer.

Exposing inner values changes what onnxruntime fuses, so this runs a copy of the file.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ..aliases import TfTensor
from ..capture.record import Tensor, needed
from ..capture.replay import replay
from ..layer_map import Mark, Tap, places_tap
from . import compare
from .cases import Case
from .compare import Difference
from .pairing import Pairing
from .policy import Policy, is_float
from .runners import OnnxFile


class Copy:
    """A file that also returns the values in `names`, or all of them."""

    def __init__(self, file: OnnxFile, names: Sequence[str] | None) -> None:
        model = file.read()
        made = [name for node in model.graph.node for name in node.output if name]
        self.names = list(
            dict.fromkeys(made if names is None else filter(set(made).__contains__, names))
        )
        listed = {y.name for y in model.graph.output}
        model.graph.output.extend(
            onnx.ValueInfoProto(name=n) for n in self.names if n not in listed
        )
        self._session = file.session_for(model)

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return (
            dict(zip(self.names, self._session.run(self.names, feed), strict=True))
            if self.names
            else {}
        )


class Layers:
    """The comparison of the values that a file says are its layers' outputs."""

    def __init__(
        self, pairing: Pairing, marked: Mapping[str, Sequence[Mark]], policy: Policy
    ) -> None:
        assert isinstance(pairing.file, OnnxFile)
        self._pairing, self._policy = pairing, policy
        self._copy = Copy(pairing.file, list(marked))
        self._marked = {v.tap: (name, v) for name in self._copy.names for v in marked[name]}
        self._marked = {
            tap: (name, mark)
            for tap, (name, mark) in self._marked.items()
            if mark.places is None or places_tap(mark.places) in self._marked
        }
        self.compared: set[int] = set()

    def __enter__(self) -> "Layers":
        return self

    def __exit__(self, *_: object) -> None:
        del self._copy  # It maps the file's external weights.

    def first_fault(self, case: Case) -> tuple[Tap, Difference] | None:
        values = self._pairing.guarded(self._copy.run, case.inputs)
        taps: dict[Tensor, Tap] = {}
        for tap, tensor in case.trace.taps.items():
            if tap in self._marked:
                taps.setdefault(tensor, tap)
                self.compared |= {tap.layer} - {-1}
        differences: list[tuple[Tensor, Difference]] = []

        def watch(tensor: Tensor, value: TfTensor) -> None:
            if tensor in taps:
                name, mark = self._marked[taps[tensor]]
                expected, actual = mark.pick(np.asarray(value)), values[name]
                allowed = compare.allowance(expected, self._policy)
                if self._policy.is_explicit and is_float(expected):
                    scale = compare.magnitude(expected)
                    allowed += self._policy.explicit_allowance(expected.dtype.name, scale)
                if mark.places is not None:
                    places = values[self._marked[places_tap(mark.places)][0]]
                    with contextlib.suppress(IndexError, ValueError):  # Then the shapes differ.
                        actual = mark.spread(actual, places, expected)
                actual = mark.arrange(actual, expected.shape)
                difference = Difference(expected, actual, allowed, mark.pick)
                if is_float(expected):  # A NaN only has to be there by the outputs.
                    difference.keep(~np.isnan(difference.expected))
                differences.append((tensor, difference))

        with np.errstate(all="ignore"):
            replay(case.trace.graph, case.inputs, watch=watch)
        values.clear()
        inner = dataclasses.replace(case, is_predicted=False)  # These values are the record's.
        compare.unexplained(inner, differences, self._policy)
        return next(((taps[tensor], wrong) for tensor, wrong in differences if wrong), None)


def first_missing(pairing: Pairing, case: Case, policy: Policy) -> int | None:
    """For anyone's file: the first layer whose output is none of its tensors, in any order."""
    assert isinstance(pairing.file, OnnxFile)
    by_size = defaultdict(list)
    for array in Copy(pairing.file, None).run(pairing.feed(case.inputs)).values():
        if isinstance(array, np.ndarray) and is_float(array):
            by_size[array.size].append(np.sort(array, axis=None))
    taps = reversed(list(case.trace.taps.items()))
    layers = {y: tap.layer for tap, y in taps if tap.kind == "output"}
    present, missing = [], []

    def watch(tensor: Tensor, value: TfTensor) -> None:
        if tensor in layers and tensor.dtype.is_floating:
            ours = np.sort(np.asarray(value), axis=None)
            allowed = policy.explicit_allowance(ours.dtype.name, compare.magnitude(ours))
            if not any(
                (compare.distance(ours, other) <= allowed).all() for other in by_size[ours.size]
            ):
                missing.append(tensor)
            elif ours[0] != ours[-1]:  # A constant proves nothing about what came before it.
                present.append(tensor)

    replay(case.trace.graph, case.inputs, watch=watch)
    # Exports merge layers, so a missing output is innocent if a later one that needs it is there.
    innocent = {y for op in needed(case.trace.graph.ops, present) for y in op.outputs}
    return next((layers[y] for y in missing if y not in innocent), None)
