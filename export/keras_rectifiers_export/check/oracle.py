"""The answers of the user's untouched model, which the record and the file must both give."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from keras import tree

from ..capture import any_size
from ..capture.replay import Rejected, replay
from ..capture.sources.base import Predictor, package_of
from ..capture.trace import LOCK, Mode, Trace, dense, rule_for
from ..errors import ExportError, gist
from ..findings import Fault, Finding
from ..inputs import axes
from ..inputs.sizes import as_input
from ..inputs.subject import Subject
from . import compare
from .cases import Case, Kind
from .policy import Policy

_MOST_TRACES = 4  # Further shapes share one trace, as they do in `predict`.


class Oracle:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._specs = subject, subject.signature.inputs
        self._by_shape: dict[axes.Shapes, Predictor] = {}
        self._has_answered = False

    def case(self, kind: Kind, label: str, given: Sequence[np.ndarray]) -> Case:
        """The model's answer to arrays in their own dtypes. Raises `Rejected` if it has none."""
        inputs = list(map(as_input, given, self._specs))
        trace = functools.partial(self._subject.traces.at, tuple(x.shape for x in inputs))
        if self._asks_the_record(trace):
            return Case(kind, label, inputs, replay(trace().graph, inputs), trace)
        return Case(kind, label, inputs, self._predict(given, inputs), trace, is_predicted=True)

    def _asks_the_record(self, trace: Callable[[], Trace]) -> bool:
        """A file stands for a half-precision model run in float32. And some draws never repeat."""
        subject = self._subject
        return bool(subject.source.half_types) or (subject.random and trace().has_made_up_seeds)

    def continued(self, case: Case, state: Sequence[np.ndarray]) -> Case:
        """The case from that state on. The state follows the inputs, and then the outputs."""
        shapes, inputs = tuple(x.shape for x in case.inputs), [*case.inputs, *state]
        trace = functools.cache(lambda: self._subject.traces.at(shapes, Mode(carries_state=True)))
        if self._asks_the_record(case.get_trace):
            return Case(case.kind, case.label, inputs, replay(trace().graph, inputs), trace)
        variables = [x.variable for x in case.trace.state]
        predictor = self._by_shape.get(shapes) or self._new_predictor()
        with self._restoring():
            for variable, value in zip(variables, state, strict=True):
                variable.assign(value)
            outputs = self._answer(predictor, case.inputs)
            outputs += [np.asarray(variable.numpy()) for variable in variables]
        return Case(case.kind, case.label, inputs, outputs, trace, is_predicted=True)

    def _predict(self, given: Sequence[np.ndarray], inputs: list[np.ndarray]) -> list[np.ndarray]:
        # `predict` casts floats itself, and hands on integers as they are.
        own = [x if x.dtype.kind in "biu" else y for x, y in zip(given, inputs, strict=True)]
        own = [np.asarray(x, x.dtype.newbyteorder("=")) for x in own]
        if any(x.dtype != y.dtype for x, y in zip(own, inputs, strict=True)):
            with contextlib.suppress(Rejected):  # Then they only mean something once they are cast.
                return self._at_any_shape(own)
        return self._at_any_shape(inputs)

    def _at_any_shape(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        subject, shapes = self._subject, tuple(x.shape for x in inputs)
        if shapes not in self._by_shape and len(self._by_shape) >= _MOST_TRACES:
            with contextlib.suppress(Rejected, ExportError):  # The model may need known sizes.
                if any(rule_for(x, any_size.RULES) for x in subject.source.layers.values()):
                    return replay(
                        subject.traces.for_any_size().graph,
                        list(map(as_input, inputs, self._specs)),
                    )
                return self._call(self._shared, inputs)
        predictor = self._by_shape.get(shapes) or self._new_predictor()
        # State that the record has missed shows in a second call.
        outputs = self._call(predictor, inputs, calls=1 if self._has_answered else 2)
        self._by_shape[shapes], self._has_answered = predictor, True
        return outputs

    @functools.cached_property
    def _shared(self) -> Predictor:
        return self._new_predictor()

    def _new_predictor(self) -> Predictor:
        with LOCK:
            return self._subject.source.predictor(self._subject.signature.raw)

    def _call(
        self, predictor: Predictor, inputs: Sequence[np.ndarray], calls: int = 1
    ) -> list[np.ndarray]:
        """The outputs of the last of some calls, whose writes to variables are then undone."""
        shapes, subject = tuple(x.shape for x in inputs), self._subject
        if calls > 1 and (subject.random or subject.traces.at(shapes).state):
            calls = 1  # A second call is meant to differ.
        with self._restoring():
            return [self._answer(predictor, inputs) for _ in range(calls)][-1]

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        with LOCK, _unfused(), tf.device("CPU"), contextlib.ExitStack() as restore:
            for variable in self._subject.traces.written:
                restore.callback(variable.assign, tf.identity(variable))
            yield

    def _answer(self, predictor: Predictor, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            outputs = predictor(
                self._subject.signature.pack(list(map(tf.convert_to_tensor, inputs)))
            )
        except Exception as error:
            raise Rejected(error) from error
        return list(map(np.asarray, tree.flatten(dense(outputs))))

    def as_it_is(self, case: Case) -> Case:
        """The case for a half-precision model in its own precision."""
        shapes = tuple(x.shape for x in case.inputs)
        trace = self._subject.traces.at(shapes, Mode(widen=False))
        try:
            outputs = self._at_any_shape(case.inputs)
        except Rejected as error:
            raise Finding(
                f"Keras can't predict ({case}): {gist(error)}", "", Fault.MODEL
            ) from error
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
        groups = self._subject.sample.groups if self._subject.sample else []
        cast = [
            f"{spec.name!r} is {x.dtype.name} in the sample and {spec.dtype} in the file"
            for x, spec in zip(next(iter(groups), ()), self._specs, strict=False)
            if x.dtype.kind in "biu" and x.dtype.name != spec.dtype
        ]
        source = self._subject.source
        if source.has_own_predict and package_of(source.model.predict) != "keras_hub":
            advice = (
                "The model's class has a `predict` of its own, and Python outside `predict_step` "
                "can't go into a file. Move those steps into `call` or `predict_step`, written "
                "with keras.ops."
            )
        elif cast and source.declared is None:
            advice = f"The input {cast[0]}. Give the sample and input_signature the same dtype."
        else:
            advice = (
                "Make sure that the model's Python code does the same each time that it runs. If "
                "it does, this is a fault in keras-rectifiers."
            )
        message = f"`predict` disagrees with the export's record of the model: {how}."
        return Finding(message, advice, Fault.MODEL)


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """On some processors a fused ReLU turns NaN into 0, which the model itself doesn't."""
    optimizer = tf.config.optimizer
    before = optimizer.get_experimental_options().get("remapping")
    optimizer.set_experimental_options({"remapping": False})
    try:
        yield
    finally:
        optimizer.set_experimental_options({"remapping": before})
