"""The Keras side of an export, and the only code that touches the user's model."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from ..errors import ExportError, UsageError, gist
from ..report import TensorInfo
from . import any_size, axes, branches, signature
from .record import Tensor
from .replay import Rejected, replay
from .signature import BATCH
from .trace import LOCK, Rules, Trace, Tracer, ours, place


class Capture:
    """A model ready for export. Inputs and outputs are flat lists, in the signature's order."""

    def __init__(self, model: Any, sample: Any = None, input_signature: Any = None) -> None:
        require_tensorflow()
        _require_a_built_model(model)
        with LOCK:
            self.signature, self.sample = signature.resolve(model, sample, input_signature)
            self._tracer = Tracer(model, self.signature.raw)
        self._model = model
        self._traces: dict[axes.Shapes, Trace] = {}
        self._rejection: Rejected | None = None
        self.half_types = self._tracer.half_types
        self.layer_paths = self._tracer.paths
        layers = list(self._tracer.layers.values())
        # Keras numbers its default names by the process, so those can't identify a model.
        kinds = " ".join(type(layer).__name__ for layer in layers)
        self.fingerprint = hashlib.sha256(kinds.encode()).hexdigest()[:16]
        self.quantized = {
            path: layer.quantization_mode
            for path, layer in self._tracer.layers.items()
            if getattr(layer, "quantization_mode", None)
        }
        formats = {getattr(x, "data_format", None) for x in layers if hasattr(x, "kernel_size")}
        self.is_channels_first = formats == {"channels_first"}
        self.has_own_code = not all(map(_is_stock, (model, *layers)))
        self.notes = self._where_the_file_starts()

    def _where_the_file_starts(self) -> list[str]:
        if not signature.has_preprocessor(self._model):
            return []
        name = self._model.preprocessor.name
        if self.signature.raw:
            return [f"The file includes the preprocessor {name!r}, as `predict` does."]
        return [f"The file starts after the preprocessor {name!r}: feed it what that returns."]

    def trace(self, rules: Rules | None = None) -> Trace:
        """The model for every size that its signature allows."""
        try:
            return self._trace(self.signature.inputs, {**any_size.RULES, **(rules or {})})
        except Rejected as error:
            why = gist(error)
            if isinstance(error.__cause__, tf.errors.OperatorNotAllowedInGraphError):
                why = "its Python code branches on, or loops over, an unknown size or value."
            raise ExportError(
                f"Keras can't trace {place(self._tracer.failed_in)} for "
                f"{', '.join(map(str, self.signature.inputs))}: {why} If the model needs "
                "fixed sizes, pass them in input_signature (--input on the command line)."
            ) from error.__cause__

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

    def run(self, trace: Trace, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs. On an image that is too small, TensorFlow gives nothing, or nonsense."""
        has_text = any(spec.dtype == "string" for spec in self.signature.inputs)
        layers = {tensor: tap.layer for tap, tensor in trace.taps.items()}

        def refuse_empty(tensor: Tensor, value: Any) -> None:
            if tensor in layers and not has_text and len(value.shape) > 2 and 0 in value.shape:
                name = self.path_of(layers[tensor])
                raise Rejected(ValueError(f"the input is too small for {place(name)}"))

        return replay(trace.graph, inputs, watch=refuse_empty)

    @property
    def has_nan_weights(self) -> bool:
        weights = (w for w in self._model.weights if keras.backend.is_float_dtype(w.dtype))
        return any(bool(tf.reduce_any(tf.math.is_nan(w.value))) for w in weights)

    def path_of(self, layer: int) -> str | None:
        return self.layer_paths[layer] if layer >= 0 else None

    def plain_inputs(self, sizes: axes.Sizes) -> list[np.ndarray]:
        """The sample's values at these sizes, else zeros and empty text."""
        shapes = axes.shapes(self.signature.inputs, sizes)
        if self.sample is not None:
            return [np.resize(a[:8], s) for a, s in zip(self.sample[0], shapes, strict=True)]
        return [
            np.full(shape, "a", object) if spec.dtype == "string" else np.zeros(shape, spec.dtype)
            for spec, shape in zip(self.signature.inputs, shapes, strict=True)
        ]

    def _attempt(self, sizes: axes.Sizes, trace: Trace | None = None) -> float:
        inputs = self.plain_inputs(sizes)
        try:
            self.run(trace or self.trace_at(tuple(x.shape for x in inputs)), inputs)
        except Rejected as error:
            self._rejection = error
            return error.position
        return math.inf

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """A size for each dynamic axis that the model accepts, with a batch of 1."""
        inputs = self.signature.inputs
        if self.sample is not None:
            return axes.sizes_of(inputs, [a.shape for a in self.sample[0]]) | {BATCH: 1}
        if (sizes := axes.smallest_accepted(inputs, self._attempt)) is None:
            raise needs_a_sample(self._rejection)
        return sizes

    @functools.cached_property
    def inputs(self) -> list[TensorInfo]:
        """The signature's inputs, with one name for axes that must be equal."""
        inputs = self.signature.inputs
        if len(axes.names(inputs)) < 2:
            return inputs
        try:
            trace = self.trace()
        except ExportError:  # `verify` also takes models that need known sizes.
            trace = None
        return axes.tie(inputs, self.sizes, functools.partial(self._attempt, trace=trace))

    def output_names(self, trace: Trace) -> list[str]:
        return signature.output_names(self._model, trace.structure, self.signature)

    def output_axes(self, outputs: Sequence[TensorInfo]) -> list[TensorInfo]:
        """Give each unknown axis a name: an input's, if it follows that one at two sizes."""
        runs = []
        base = axes.sizes_of(self.inputs, axes.shapes(self.inputs, self.sizes))
        for rows in (1, 3) if any(None in spec.shape for spec in outputs) else ():
            # In the second run no two axes are equal, if the model allows it.
            apart = {name: size * (1 + (i + 1) % 3) for i, (name, size) in enumerate(base.items())}
            for sizes in [base] if rows == 1 else [apart | {BATCH: rows}, base | {BATCH: rows}]:
                inputs = self.plain_inputs(self._untied(sizes))
                with contextlib.suppress(Rejected):
                    results = self.run(self.trace_at(tuple(x.shape for x in inputs)), inputs)
                    runs.append((sizes, results))
                    break

        def name(index: int, axis: int) -> str:
            for candidate in base if len(runs) == 2 else ():
                seen = {(sizes[candidate], ys[index].shape[axis]) for sizes, ys in runs}
                if len(seen) == 2 and all(given == got for given, got in seen):
                    return candidate
            return f"{outputs[index].name}_{axis}"

        return [
            dataclasses.replace(
                spec, shape=tuple(name(i, a) if n is None else n for a, n in enumerate(spec.shape))
            )
            for i, spec in enumerate(outputs)
        ]

    def _untied(self, sizes: axes.Sizes) -> dict[str, int]:
        return axes.sizes_of(self.signature.inputs, axes.shapes(self.inputs, sizes))

    def turning_points(self) -> Iterator[dict[str, int]]:
        """Sizes on each side of every comparison that the model's own code makes with a size."""
        if not self.has_own_code:
            return
        dynamic = axes.sizes_of(self.inputs, axes.shapes(self.inputs, self.sizes))
        base = dynamic | ({BATCH: 2} if BATCH in dynamic else {})
        margins = self._margins(base)
        for name, size in base.items() if margins else ():
            for other in (size * 2, size // 2):
                if other and (others := self._margins(base | {name: other})) is not None:
                    points = branches.turning_points(size, margins or {}, other, others)
                    yield from (base | {name: point} for point in sorted(points))
                    break

    def _margins(self, sizes: axes.Sizes) -> branches.Margins | None:
        specs = [tensor_spec(spec) for spec in self._fixed(axes.shapes(self.inputs, sizes))]
        with branches.comparisons() as margins, contextlib.suppress(Exception):
            with self.traceable({}) as predict:
                ours(predict).get_concrete_function(*specs)
            return margins
        return None

    @contextlib.contextmanager
    def traceable(self, rules: Rules = any_size.RULES) -> Iterator[Any]:
        """Yield the model as a function of flat symbolic inputs, which reads no seed."""
        weights = set(map(id, self._model.weights))
        seeds = [variable for variable in self._model.variables if id(variable) not in weights]

        def predict(*inputs: Any) -> Any:
            state = [(seed, tf.zeros(seed.shape, seed.dtype)) for seed in seeds]
            with keras.StatelessScope(state, collect_losses=True):
                return self._tracer.predict(self.signature.pack(inputs))

        with self._tracer.altered(rules):
            yield predict

    def tables(self) -> list[Any]:
        """The lookup tables, which a SavedModel has to hold."""
        with LOCK:
            layers = [
                x for x in (self._model, *self._tracer.layers.values()) if hasattr(x, "weights")
            ]
            held = [item for layer in layers for item in vars(layer).values()]
            held += tf.train.TrackableView(self._model).descendants()
        kind = tf.saved_model.experimental.TrackableResource
        return list({id(item): item for item in held if isinstance(item, kind)}.values())

    def own_predict(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """What `predict` itself returns, if the model's class has replaced more than its step."""
        model = self._model
        names = ("predict", "make_predict_function")
        replaced = any(getattr(type(model), n) is not getattr(keras.Model, n) for n in names)
        if (
            not replaced
            or self.half_types
            or self.signature.raw != signature.has_preprocessor(model)
        ):
            return None
        with LOCK, contextlib.ExitStack() as restore, keras.StatelessScope():
            restore.callback(setattr, model, "predict_function", model.predict_function)
            model.predict_function = None
            options = inspect.signature(model.predict).parameters
            quiet = {"verbose": 0} if "verbose" in options or "kwargs" in options else {}
            return list(
                map(np.asarray, tree.flatten(model.predict(self.signature.pack(inputs), **quiet)))
            )


def tensor_spec(spec: TensorInfo, name: str | None = None) -> Any:
    shape = [n if isinstance(n, int) else None for n in spec.shape]
    return tf.TensorSpec(shape, spec.dtype, name)


def needs_a_sample(rejection: BaseException | None) -> UsageError:
    why = f" ({gist(rejection)})" if rejection else ""
    return UsageError(f"Give a sample: Keras can't run this model on generated inputs{why}.")


def require_tensorflow() -> None:
    if keras.backend.backend() != "tensorflow":
        raise ExportError(
            f"Exporting needs Keras's TensorFlow backend, and this process uses "
            f"{keras.backend.backend()}. Save the model with model.save('model.keras'), then "
            "run `keras-rectifiers export model.keras model.onnx`, which loads it under "
            "TensorFlow."
        )


def _require_a_built_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise UsageError(
            f"Expected a keras.Model. Received: {model!r}. Load a saved model with "
            "keras.saving.load_model, and wrap a single layer in keras.Sequential."
        )
    if not model.built:
        raise UsageError(
            f"The model {model.name!r} isn't built, so it has no trained weights. "
            "Give it a keras.Input, or call it once on a batch."
        )


def _is_stock(layer: Any) -> bool:
    """Whether all of the code that the layer runs is Keras's or ours."""
    functions = [getattr(layer, name, None) for name in ("function", "activation")]
    items = [type(layer), *(f for f in functions if callable(f) and not hasattr(f, "weights"))]
    packages = {str(getattr(item, "__module__", "")).partition(".")[0] for item in items}
    return packages <= {"keras", "keras_rectifiers"}
