"""The answers of the user's untouched model, which the record and the file must both give."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from ..capture import any_size
from ..capture.model import Capture
from ..capture.replay import Rejected, replay
from ..capture.sources.base import Predictor
from ..capture.trace import Trace
from ..errors import ExportError, gist
from ..findings import Finding
from ..inputs import axes
from ..inputs.interface import as_input
from . import compare
from .cases import Case, Kind
from .policy import Policy

_MOST_TRACES = 4  # Further shapes share one trace, as they do in `predict`.


class Oracle:
    def __init__(self, capture: Capture) -> None:
        self._capture, self._specs = capture, capture.signature.inputs
        self._by_shape: dict[axes.Shapes, Predictor] = {}
        self._has_answered = False

    def case(self, kind: Kind, label: str, given: Sequence[np.ndarray]) -> Case:
        """The model's answer to arrays in their own dtypes. Raises `Rejected` if it has none."""
        inputs = list(map(as_input, given, self._specs))
        trace = functools.partial(self._capture.trace_at, tuple(x.shape for x in inputs))
        if self._capture.source.half_types:  # The file stands for the model run in float32.
            return Case(kind, label, inputs, replay(trace().graph, inputs), trace)
        return Case(kind, label, inputs, self._predict(given, inputs), trace, is_predicted=True)

    def _predict(self, given: Sequence[np.ndarray], inputs: list[np.ndarray]) -> list[np.ndarray]:
        # `predict` casts floats itself, and hands on integers as they are.
        own = [x if x.dtype.kind in "biu" else y for x, y in zip(given, inputs, strict=True)]
        own = [np.asarray(x, x.dtype.newbyteorder("=")) for x in own]
        if any(x.dtype != y.dtype for x, y in zip(own, inputs, strict=True)):
            with contextlib.suppress(Rejected):  # Then they only mean something once they are cast.
                return self._at_any_shape(own)
        return self._at_any_shape(inputs)

    def _at_any_shape(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        capture, shapes = self._capture, tuple(x.shape for x in inputs)
        if shapes not in self._by_shape and len(self._by_shape) >= _MOST_TRACES:
            with contextlib.suppress(Rejected, ExportError):  # The model may need known sizes.
                if any(type(layer) in any_size.RULES for layer in capture.source.layers.values()):
                    return replay(capture.trace().graph, list(map(as_input, inputs, self._specs)))
                return capture.predict(self._shared, inputs)
        predictor = self._by_shape.get(shapes) or capture.predictor()
        # State that the record has missed shows in a second call.
        outputs = capture.predict(predictor, inputs, calls=1 if self._has_answered else 2)
        self._by_shape[shapes], self._has_answered = predictor, True
        return outputs

    @functools.cached_property
    def _shared(self) -> Predictor:
        return self._capture.predictor()

    def as_it_is(self, case: Case) -> Case:
        """The case for a half-precision model in its own precision."""
        shapes = tuple(x.shape for x in case.inputs)
        trace = self._capture.trace_at(shapes, widen=False)
        try:
            outputs = self._at_any_shape(case.inputs)
        except Rejected as error:
            raise Finding(f"Keras can't predict ({case}): {gist(error)}", "") from error
        return dataclasses.replace(
            case, expected=outputs, get_trace=lambda: trace, is_predicted=True
        )

    def require_agreement(self, case: Case, names: Sequence[str]) -> None:
        """The record has to give what the model did, or it is no guide to the file."""
        trace: Trace = case.trace
        try:
            actual = replay(trace.graph, case.inputs)
        except Rejected as error:
            raise self._misread(f"the record fails ({case}): {gist(error)}") from error
        if len(actual) != len(case.expected):
            counts = f"{len(case.expected)} outputs, and the record has {len(actual)}"
            raise self._misread(f"it gives {counts}")
        pairs = zip(case.expected, actual, strict=True)
        found = [compare.Difference(a, b, compare.allowance(a, Policy())) for a, b in pairs]
        tensors = list(zip(trace.graph.outputs, found, strict=True))
        if wrong := compare.unexplained(case, tensors, Policy()):
            name, what = names[found.index(wrong[0])], wrong[0].describe("the record")
            raise self._misread(f"for the output {name!r} ({case}), {what}")

    def _misread(self, how: str) -> Finding:
        groups = self._capture.sample.groups if self._capture.sample else []
        cast = [
            f"{spec.name!r} is {x.dtype.name} in the sample and {spec.dtype} in the file"
            for x, spec in zip(next(iter(groups), ()), self._specs, strict=False)
            if x.dtype.kind in "biu" and x.dtype.name != spec.dtype
        ]
        if self._capture.source.has_own_predict:
            advice = (
                "The model's class has a `predict` of its own, and Python outside `predict_step` "
                "can't go into a file. Move those steps into `call` or `predict_step`, written "
                "with keras.ops."
            )
        elif cast and self._capture.source.declared is None:
            advice = f"The input {cast[0]}. Give the sample and input_signature the same dtype."
        else:
            advice = (
                "Make sure that the model's Python code does the same each time that it runs. If "
                "it does, this is a fault in keras-rectifiers."
            )
        return Finding(f"`predict` disagrees with the export's record of the model: {how}.", advice)
