"""A model ready for export. This is the only code that touches the user's model."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_rectifiers.data.specs import listed

from ..errors import ExportError, UsageError, gist
from ..inputs import axes, signature, size_watch
from ..report import TensorInfo
from . import any_size
from .replay import Rejected
from .sources import source_of
from .sources.base import Predictor
from .trace import LOCK, Rules, Trace, Tracer, dense, ours, place


class Capture:
    """Traces and runs one model. Inputs and outputs are flat lists, in the signature's order."""

    def __init__(self, model: Any, sample: Any = None, input_signature: Any = None) -> None:
        with LOCK:
            self.source = source_of(model)
            self.signature, self.sample = signature.resolve(self.source, sample, input_signature)
        self._tracer = Tracer(self.source, self.signature.raw)
        self._traces: dict[axes.Shapes | None, Trace] = {}
        self.layer_paths = self._tracer.paths
        # Keras numbers its default names by the process, so those can't identify a model.
        kinds = " ".join(type(layer).__name__ for layer in self.source.layers.values())
        self.fingerprint = hashlib.sha256(kinds.encode()).hexdigest()[:16]

    def trace(self, rules: Rules | None = None) -> Trace:
        """The model for every size that its signature allows."""
        if rules is None and None in self._traces:
            return self._traces[None]
        try:
            trace = self._trace(self.signature.inputs, {**any_size.RULES, **(rules or {})})
        except Rejected as error:
            why = gist(error)
            if isinstance(error.__cause__, tf.errors.OperatorNotAllowedInGraphError):
                why = "its Python code branches on, or loops over, an unknown size or value."
            raise ExportError(
                f"Keras can't trace {place(self._tracer.failed_in)} for "
                f"{listed(self.signature.inputs)}: {why} If the model needs fixed sizes, "
                "pass them in input_signature (--input on the command line)."
            ) from error.__cause__
        return self._traces.setdefault(None, trace) if rules is None else trace

    def trace_at(self, shapes: axes.Shapes, widen: bool = True) -> Trace:
        """The model as `predict` traces it for a first batch of these shapes. May be `Rejected`."""
        if not widen:
            return self._trace(self._fixed(shapes), {}, widen=False)
        if shapes not in self._traces:
            self._traces[shapes] = self._trace(self._fixed(shapes), {})
        return self._traces[shapes]

    def _fixed(self, shapes: axes.Shapes) -> list[TensorInfo]:
        pairs = zip(self.signature.inputs, shapes, strict=True)
        return [dataclasses.replace(spec, shape=shape) for spec, shape in pairs]

    def _trace(self, inputs: Sequence[TensorInfo], rules: Rules, widen: bool = True) -> Trace:
        specs = [tensor_spec(spec) for spec in inputs]
        try:
            return self._tracer.trace(specs, self.signature.pack, rules, widen)
        except ExportError:
            raise
        except Exception as error:  # A model may refuse an input in any way it likes.
            raise Rejected(error) from error

    def size_uses(self, shapes: axes.Shapes) -> tuple[dict[size_watch.Place, size_watch.Use], bool]:
        """What the model's own code does with sizes at these shapes, and whether it takes them."""
        specs, running = [tensor_spec(spec) for spec in self._fixed(shapes)], self._tracer.running
        with size_watch.uses(lambda: running[-1] if running else None) as found:
            with contextlib.suppress(Exception), self.traceable({}) as predict:
                ours(predict).get_concrete_function(*specs)
                return found, True
            return found, False

    def predictor(self) -> Predictor:
        with LOCK:
            return self.source.predictor(self.signature.raw)

    def predict(
        self, predictor: Predictor, inputs: Sequence[np.ndarray], calls: int = 1
    ) -> list[np.ndarray]:
        """The untouched model's outputs on the last of some calls. May be `Rejected`.

        Whatever it writes to its variables is undone.
        """
        written = {id(v): v for trace in self._traces.values() for v in trace.written}
        with LOCK, contextlib.ExitStack() as restore, tf.device("CPU"):
            restore.enter_context(_unfused())
            for variable in written.values():
                restore.callback(variable.assign, tf.identity(variable))
            try:
                batch = self.signature.pack(list(map(tf.convert_to_tensor, inputs)))
                outputs = [predictor(batch) for _ in range(calls)][-1]
            except Exception as error:
                raise Rejected(error) from error
        return list(map(np.asarray, tree.flatten(dense(outputs))))

    def path_of(self, layer: int) -> str | None:
        return self.layer_paths[layer] if layer >= 0 else None

    def output_names(self, trace: Trace) -> list[str]:
        return signature.output_names(self.source, trace.structure, self.signature)

    @contextlib.contextmanager
    def traceable(self, rules: Rules = any_size.RULES) -> Iterator[Any]:
        """Yield the model as a function of flat symbolic inputs, which reads no seed."""
        model, seeds = self.source.model, []
        if isinstance(model, keras.Model):
            weights = set(map(id, model.weights))
            seeds = [variable for variable in model.variables if id(variable) not in weights]

        def predict(*inputs: Any) -> Any:
            state = [(seed, tf.zeros(seed.shape, seed.dtype)) for seed in seeds]
            with keras.StatelessScope(state, collect_losses=True):
                return self._tracer.predict(self.signature.pack(inputs))

        with self._tracer.altered(rules):
            yield predict

    def tables(self) -> list[Any]:
        """The lookup tables, which a SavedModel has to hold."""
        with LOCK:
            layers = (self.source.model, *self.source.layers.values())
            held = [item for x in layers if hasattr(x, "weights") for item in vars(x).values()]
            held += tf.train.TrackableView(self.source.model).descendants()
        kind = tf.saved_model.experimental.TrackableResource
        return list({id(item): item for item in held if isinstance(item, kind)}.values())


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


def tensor_spec(spec: TensorInfo, name: str | None = None) -> Any:
    return tf.TensorSpec([n if isinstance(n, int) else None for n in spec.shape], spec.dtype, name)


def needs_a_sample(rejection: BaseException | None) -> UsageError:
    why = f" ({gist(rejection)})" if rejection else ""
    return UsageError(f"Give a sample: Keras can't run this model on generated inputs{why}.")
