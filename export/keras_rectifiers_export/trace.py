"""Tracing a model into a TensorFlow graph whose ops say which layer they belong to."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rectifiers.tools.inspection import intercept

from .errors import ExportError, gist
from .source import Source

_TAG = re.compile(r"keras_layer_(\d+)")
_RANDOM_OP = re.compile(r"Random|TruncatedNormal|Multinomial|StatelessShuffle")


@dataclass
class Trace:
    """A traced model. `function` takes the model's inputs and then `weights`."""

    function: Any
    weights: list[np.ndarray]
    layer_paths: list[str]

    def layer_of(self, op_name: str) -> str | None:
        """The path of the innermost layer that made an op."""
        tags = _TAG.findall(op_name)
        return self.layer_paths[int(tags[-1])] if tags else None

    def place_of(self, op_name: str) -> str:
        layer = self.layer_of(op_name)
        return "the model's own code" if layer is None else f"the layer {layer!r}"


def input_specs(source: Source) -> list[tf.TensorSpec]:
    return [
        tf.TensorSpec(
            [n if isinstance(n, int) else None for n in spec.shape], spec.dtype, spec.name
        )
        for spec in source.signature.inputs
    ]


@contextlib.contextmanager
def traceable(source: Source) -> Iterator[None]:
    """Inside the block, the model computes in float32 and tags its ops with their layer."""
    layers = list(source.layers.values())
    numbers = {id(layer): number for number, layer in enumerate(layers)}

    def tagged(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(f"keras_layer_{numbers[id(layer)]}"):
            return call(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for layer in (source.model, *layers):
            # Keras makes a graph scope of each layer's name, and TensorFlow is strict about those.
            if not re.fullmatch(r"[A-Za-z0-9.][\w.\-]*", layer.name, re.ASCII):
                stack.callback(setattr, layer, "name", layer.name)
                layer.name = "layer"
        stack.enter_context(source.in_float32())
        stack.enter_context(intercept(layers, tagged))
        yield


def trace(source: Source) -> Trace:
    """Trace the model at inference. Refuses one whose outputs depend on more than its inputs."""
    model = source.model
    # Weights go in as arguments, so that the converter never copies or folds them. tf2onnx only
    # turns a loop into an LSTM or GRU op when its weights are constants.
    recurrent = [x for x in source.layers.values() if isinstance(x, keras.layers.RNN)]
    inside = {id(weight) for layer in recurrent for weight in layer.weights}
    outside = [w for w in model.weights if id(w) not in inside and "float" in w.dtype]
    outside_ids = set(map(id, outside))
    constant = [v for v in model.variables if id(v) not in outside_ids]
    constant_values = [variable.numpy() for variable in constant]
    count = len(source.signature.inputs)
    updated: dict[str, Any] = {}

    def forward(*tensors: Any) -> list[Any]:
        values = [*tensors[count:], *map(tf.constant, constant_values)]
        state = list(zip(outside + constant, values, strict=True))
        with keras.StatelessScope(state) as scope:
            outputs = source.call(tensors[:count])
        updated.update({x.op.name: v for v, x in state if scope.get_current_value(v) is not x})
        return outputs

    specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in input_specs(source)]
    specs += [tf.TensorSpec(weight.shape, weight.dtype) for weight in outside]
    try:
        with traceable(source):
            function = tf.function(forward, autograph=False).get_concrete_function(*specs)
    except Exception as error:
        raise ExportError(
            f"Keras can't trace the model for {', '.join(map(str, source.signature.inputs))}: "
            f"{gist(error)} If the model needs fixed sizes, pass them in input_signature."
        ) from error
    # np.asarray views a tensor's memory, where Variable.numpy() would copy it.
    weights = [np.asarray(tf.convert_to_tensor(weight.value)) for weight in outside]
    result = Trace(function, weights, list(source.layers))
    _refuse_impure(result, source, updated)
    return result


def _refuse_impure(traced: Trace, source: Source, updated: dict[str, Any]) -> None:
    graph = traced.function.graph
    library = {f.signature.name: f for f in graph.as_graph_def().library.function}
    ops = _ancestors(graph.outputs)
    for op in ops:
        for name, kind in _with_bodies(op.node_def, library):
            if _RANDOM_OP.search(kind):
                raise ExportError(
                    f"The output is random at inference: {traced.place_of(name)} draws random "
                    "numbers, so no file could be checked against it. Remove training=True from "
                    "the call of that layer, or of an earlier one (Keras passes it on), or take "
                    "the noise as an input of the model."
                )
    changed = {id(updated[op.name]) for op in ops if op.name in updated}
    for path, layer in reversed([(source.model.name, source.model), *source.layers.items()]):
        if getattr(layer, "stateful", False) or changed & set(map(id, layer.variables)):
            raise ExportError(
                f"The layer {path!r} carries state from one call to the next, which a file can't. "
                "Take the state as an input and return it as an output (for an RNN: "
                "stateful=False, initial_state and return_state=True)."
            )


def _ancestors(tensors: Sequence[Any]) -> list[Any]:
    """The ops that `tensors` are computed from."""
    found = {tensor.op.name: tensor.op for tensor in tensors}
    queue = list(found.values())
    for op in queue:
        for tensor in op.inputs:
            if tensor.op.name not in found:
                found[tensor.op.name] = tensor.op
                queue.append(tensor.op)
    return queue


def _with_bodies(node: Any, library: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The name and op of `node`, and of every node in the loops and functions that it calls."""
    name = f"{prefix}/{node.name}"
    yield name, node.op
    for attribute in node.attr.values():
        for called in (attribute.func, *attribute.list.func):
            for inner in library[called.name].node_def if called.name in library else ():
                yield from _with_bodies(inner, library, name)
