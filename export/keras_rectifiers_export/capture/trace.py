"""Tracing what `model.predict` runs into a record that knows each op's layer."""

import contextlib
import re
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_rectifiers import inspection

from ..errors import ExportError
from .record import Graph, Reader, Tap, Tensor

# Called as `rule(layer, *args, **kwargs)` in place of a layer of exactly the class that it is
# listed under. It returns NotImplemented, or raises Declined, to leave the layer as it is.
Rules = Mapping[type, Callable[..., Any]]

LOCK = threading.RLock()  # Held whenever a model is read or altered.
HALF_TYPES = ("float16", "bfloat16")

_our_graphs: weakref.WeakSet[Any] = weakref.WeakSet()
_TAG = re.compile(r"keras_layer_(\d+)")
_RANDOM_OP = re.compile(r"Random|TruncatedNormal|Multinomial|StatelessShuffle")
# These can hide a wrong input, so the check looks at that too.
_HIDING_OPS = {"ArgMax", "ArgMin", "LogSoftmax", "Sigmoid", "Softmax", "Tanh", "TopKV2"}
# How often these call their inner layers depends on how they are traced.
_REPEATING = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)


class Declined(Exception):
    """A rule doesn't apply, for a reason that the report should give."""


@dataclass(frozen=True)
class Trace:
    """`structure` nests the graph's outputs as the model returns them."""

    graph: Graph
    taps: Mapping[Tap, Tensor]
    structure: Any
    notes: tuple[str, ...]
    callbacks: Any  # What keeps the model's Python callbacks alive, if it has any.


class Tracer:
    """Runs one model in TensorFlow's graph mode, and leaves no mark on it."""

    def __init__(self, model: Any, preprocess: bool) -> None:
        self.model, self.preprocess = model, preprocess
        self.layers: dict[str, Any] = inspection.walk(model, operations=True)
        self.paths = list(self.layers)
        self.failed_in: str | None = None  # The innermost layer that raised in the last trace.
        self._numbers = {id(layer): number for number, layer in enumerate(self.layers.values())}
        real = [x for x in (model, *self.layers.values()) if isinstance(x, keras.layers.Layer)]
        self._real_layers = real
        self._repeated = {
            self._numbers[id(inner)]
            for layer in real
            if isinstance(layer, _REPEATING)
            for inner in inspection.walk(layer, operations=True).values()
        }
        self._half = [
            (layer, _own_policy(layer))
            for layer in real
            if layer.compute_dtype in HALF_TYPES and not layer.quantization_mode
        ]
        self.half_types = sorted({policy.compute_dtype for _, policy in self._half})

    def predict(self, inputs: Any) -> Any:
        """One step of `model.predict`, on symbolic tensors."""
        if self.preprocess:
            data = self.model.preprocess_samples(inputs)
        else:
            data = keras.utils.pack_x_y_sample_weight(inputs)
        return _dense(self.model.predict_step(data))

    @contextlib.contextmanager
    def altered(
        self,
        rules: Rules,
        *,
        widen: bool = True,
        seen: Callable[[int, Any], None] = lambda number, outputs: None,
        notes: list[str] | None = None,
    ) -> Iterator[None]:
        """Inside the block, ops are tagged with their layer, and `rules` stand in for layers."""

        def around(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
            number, outputs = self._numbers[id(layer)], NotImplemented
            with tf.name_scope(f"keras_layer_{number}"):
                if type(layer) in rules and not layer.quantization_mode and _in_our_graph():
                    try:
                        outputs = rules[type(layer)](layer, *args, **kwargs)
                    except Declined as reason:
                        if notes is not None:
                            notes.append(f"The layer {self.paths[number]!r} {reason}.")
                try:
                    outputs = call(*args, **kwargs) if outputs is NotImplemented else outputs
                except Exception:
                    self.failed_in = self.failed_in or self.paths[number]
                    raise
            seen(number, outputs)
            return outputs

        with LOCK, contextlib.ExitStack() as stack, tf.device("CPU"):
            self.failed_in = None

            def change(layer: Any, attribute: str, value: Any, old: Any = None) -> None:
                stack.callback(setattr, layer, attribute, old or getattr(layer, attribute))
                setattr(layer, attribute, value)

            for layer in self._real_layers:
                # Keras makes a graph scope of each name, and TensorFlow is strict about those.
                if not re.fullmatch(r"[A-Za-z0-9.][\w.\-]*", layer.name, re.ASCII):
                    change(layer, "name", "layer")
                if inspection.is_from_keras(layer) and getattr(layer, "sparse", False) is True:
                    change(layer, "sparse", False)  # The same numbers, in a form that files have.
                if isinstance(layer, keras.layers.RNN) and getattr(layer, "use_cudnn", False):
                    change(layer, "use_cudnn", False)
            for layer, policy in self._half if widen else ():
                change(layer, "dtype_policy", _Float32Compute(policy.name), policy)
            stack.enter_context(inspection.intercept(self.layers.values(), around))
            yield

    def trace(
        self, specs: Sequence[Any], pack: Callable[[Any], Any], rules: Rules, widen: bool = True
    ) -> Trace:
        """Refuses a model whose outputs depend on more than its inputs."""
        outputs_of: dict[int, list[Any]] = defaultdict(list)
        notes: list[str] = []
        updated: list[Any] = []

        def forward(*inputs: Any) -> Any:
            with keras.StatelessScope(collect_losses=True) as scope:
                outputs = self.predict(pack(inputs))
            updated.extend(
                v for v in self.model.variables if scope.get_current_value(v) is not None
            )
            return outputs

        def seen(number: int, outputs: Any) -> None:
            outputs_of[number] += tree.flatten(outputs)

        with self.altered(rules, widen=widen, seen=seen, notes=notes):
            function = ours(forward).get_concrete_function(*specs)
            reader = Reader(function, self._layer_of)
            self._refuse_impure(reader, updated)
        graph = reader.graph
        found: dict[tuple[int, str], list[Tensor | None]] = {
            (number, "output"): [
                reader.tensors[y.name]
                if tf.is_symbolic_tensor(y) and y.graph is function.graph
                else None
                for y in outputs
            ]
            for number, outputs in outputs_of.items()
        }
        calls_python = any("PyFunc" in op.type for op in graph.all_ops())
        return Trace(
            graph,
            self._taps(graph, found),
            tree.map_structure(lambda _: 0, function.structured_outputs),
            tuple(dict.fromkeys(notes)),
            function if calls_python else None,
        )

    def _layer_of(self, op_name: str) -> str | None:
        tags = [int(tag) for tag in _TAG.findall(op_name)]
        return self.paths[tags[-1]] if tags and tags[-1] < len(self.paths) else None

    def _taps(
        self, graph: Graph, found: dict[tuple[int, str], list[Tensor | None]]
    ) -> dict[Tap, Tensor]:
        numbers = {path: number for number, path in enumerate(self.paths)}
        for op in graph.ops:
            number = numbers.get(op.layer or "", -1)
            repeats = number >= 0 and isinstance(self.layers[self.paths[number]], _REPEATING)
            if op.type in _HIDING_OPS and not repeats:
                found.setdefault((number, op.type), []).append(op.inputs[0])
        order = {y: index for index, op in enumerate(graph.ops) for y in op.outputs}
        taps = [
            (Tap(layer, kind, number, len(tensors)), tensor)
            for (layer, kind), tensors in found.items()
            for number, tensor in enumerate(tensors)
            if tensor in order and layer not in self._repeated
        ]
        # The layer that made a tensor comes before those that pass it on.
        return dict(sorted(taps, key=lambda pair: order[pair[1]]))

    def _refuse_impure(self, reader: Reader, updated: Sequence[Any]) -> None:
        ops = list(reader.graph.all_ops())
        for op in ops:
            if _RANDOM_OP.search(op.type):
                raise ExportError(
                    f"The output is random at inference: {place(op.layer)} draws random "
                    "numbers, so no file could be checked against it. Remove training=True from "
                    "the call of that layer, or of an earlier one (Keras passes it on), or take "
                    "the noise as an input of the model."
                )
        used = Counter(x for op in ops for x in op.inputs) + Counter(reader.graph.outputs)
        read = {id(handle) for x, handle in reader.variable_of.items() if used[x]}
        changed = {id(v) for v in updated if id(v.value.handle) in read}
        culprits = [path for handle, path in reader.assigned if id(handle) in read]
        for path, layer in reversed([(self.model.name, self.model), *self.layers.items()]):
            holds_one = changed and changed & set(map(id, getattr(layer, "variables", ())))
            if holds_one or getattr(layer, "stateful", False):
                culprits.append(path)
        if culprits:
            raise ExportError(
                f"The layer {culprits[0] or self.model.name!r} carries state from one call to the "
                "next, which a file can't. Take the state as an input and return it as an output "
                "(for an RNN: stateful=False, initial_state and return_state=True)."
            )


def place(layer: str | None) -> str:
    return "the model's own code" if layer is None else f"the layer {layer!r}"


def ours(function: Callable[..., Any], specs: Any = None) -> Any:
    """`function` as a `tf.function` inside which rules apply."""

    def exported(*inputs: Any) -> Any:
        _our_graphs.add(tf.compat.v1.get_default_graph())
        return function(*inputs)

    return tf.function(exported, specs, autograph=False)


def _in_our_graph() -> bool:
    """False in a `tf.function` of the model's own, which would keep a stand-in for good."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph in _our_graphs


def _dense(outputs: Any) -> Any:
    def convert(y: Any) -> Any:
        if isinstance(y, tf.RaggedTensor):
            raise ExportError(
                "The model returns a ragged tensor, which a file can't. Pad it: for "
                "TextVectorization, leave out ragged=True."
            )
        return tf.sparse.to_dense(y) if isinstance(y, tf.SparseTensor) else y

    return tree.map_structure(convert, outputs)


class _Float32Compute(keras.DTypePolicy):
    """Keeps the weights' dtype, so that Keras casts half-precision weights up as it reads them."""

    @property
    def compute_dtype(self) -> str:
        return "float32"


def _own_policy(layer: Any) -> Any:
    policy = layer.dtype_policy
    is_map = isinstance(policy, keras.dtype_policies.DTypePolicyMap)
    return policy[layer.path] if is_map and layer.path else policy
