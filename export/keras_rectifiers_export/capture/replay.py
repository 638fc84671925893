"""Running a record with TensorFlow's own kernels, one op at a time.

No graph optimizer takes part, and the caller can see or change every value on the way.
"""

import functools
import inspect
import json
import weakref
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .record import LOOPS, Graph, Op, Tensor, slots_of

Kernel = Callable[[Sequence[Any]], Sequence[Any]]
# Called in place of each op as `step(op, inputs)`. It gives the outputs, usually from `run_op`.
Step = Callable[[Op, Sequence[Any]], Sequence[Any]]
Watch = Callable[[Tensor, Any], None]

_RENAMED = {("Squeeze", "squeeze_dims"): "axis"}
_kernels: MutableMapping[Op, Kernel] = weakref.WeakKeyDictionary()


class Rejected(Exception):
    """Keras doesn't accept these inputs. `position` counts the ops that ran first."""

    def __init__(self, cause: BaseException, position: int = -1) -> None:
        super().__init__(str(cause))
        self.position = position


def run_op(op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
    if op not in _kernels:
        _kernels[op] = _kernel(op)
    return _kernels[op](inputs)


def replay(
    graph: Graph, inputs: Sequence[np.ndarray], step: Step = run_op, watch: Watch | None = None
) -> list[np.ndarray]:
    """The graph's outputs. `watch` is shown each tensor outside loops and branches."""
    last_read = {x: op for op in graph.ops for x in op.reads()} | dict.fromkeys(graph.outputs)
    with tf.device("CPU"):
        pairs = zip(graph.inputs, inputs, strict=True)
        values = {x: tf.convert_to_tensor(array, x.dtype) for x, array in pairs}
        for position, op in enumerate(graph.ops):
            try:
                _advance(op, values, step)
            except (tf.errors.OpError, ValueError) as error:
                raise Rejected(error, position) from error
            for y in op.outputs if watch else ():
                watch(y, values[y])  # type: ignore[misc]
            for x in op.reads():
                if last_read[x] is op:
                    values.pop(x, None)
        return [np.asarray(y) for y in _fetch(graph.outputs, values)]


def _fetch(tensors: Sequence[Tensor], values: MutableMapping[Tensor, Any]) -> list[Any]:
    return [values[x] if x.value is None else x.value for x in tensors]


def _advance(op: Op, values: MutableMapping[Tensor, Any], step: Step) -> None:
    for assertion in op.after:
        if not _fetch(assertion.inputs[:1], values)[0]:
            raise ValueError(f"an assertion in the layer {op.layer!r} fails")
    inputs = _fetch(op.inputs, values)
    if op.type in LOOPS:
        condition, body = op.bodies
        outputs: Sequence[Any] = inputs[: len(body.inputs)]
        while _run_body(condition, outputs, values, step)[0]:
            outputs = _run_body(body, outputs, values, step)
    elif op.bodies:
        index = int(inputs[0]) if op.type.endswith("Case") else int(not inputs[0])
        branch = op.bodies[index if 0 <= index < len(op.bodies) else -1]
        outputs = _run_body(branch, (), values, step)
    else:
        outputs = step(op, inputs)
    values.update(zip(op.outputs, outputs, strict=True))


def _run_body(
    graph: Graph, inputs: Sequence[Any], outer: MutableMapping[Tensor, Any], step: Step
) -> list[Any]:
    values = ChainMap(dict(zip(graph.inputs, inputs, strict=True)), outer)
    for op in graph.ops:
        _advance(op, values, step)
    return _fetch(graph.outputs, values)


def _kernel(op: Op) -> Kernel:
    if op.type in ("Identity", "IdentityN", "StopGradient"):
        return lambda inputs: inputs
    if op.type == "XlaDynamicUpdateSlice":
        from tensorflow.compiler.tf2xla.python import xla  # The op is in no public module.

        return lambda inputs: [tf.function(xla.dynamic_update_slice, jit_compile=True)(*inputs)]
    function = getattr(tf.raw_ops, op.type)
    # The Python function takes the inputs first, and has other names for a few of them.
    accepted = _parameters(op.type)
    attrs = {_RENAMED.get((op.type, key), key): value for key, value in op.attrs.items()}
    settings = {key: value for key, value in attrs.items() if key in accepted}
    if _needs_xla(op):
        function, settings = _compiled(op.type, json.dumps(settings)), {}
    slots = [name for name, _, _ in slots_of(op.schema.input_arg, op.attrs)]
    places: dict[str, int | slice] = {}
    for name, argument in zip(accepted, op.schema.input_arg, strict=False):
        start = slots.index(argument.name) if argument.name in slots else 0
        is_list = argument.number_attr or argument.type_list_attr
        span = slice(start, start + slots.count(argument.name))
        places[name] = span if is_list else start

    def kernel(inputs: Sequence[Any]) -> Sequence[Any]:
        result = function(**{name: inputs[place] for name, place in places.items()}, **settings)
        return [result] if tf.is_tensor(result) else tf.nest.flatten(result)

    return _in_pairs(kernel) if op.type in ("Conv2D", "Conv3D") else kernel


def _in_pairs(convolve: Kernel) -> Kernel:
    """Without AVX-512, TensorFlow's oneDNN is hundreds of times slower on one example than two."""

    def kernel(inputs: Sequence[Any]) -> Sequence[Any]:
        x, weights = inputs
        if x.shape[0] != 1:
            return convolve(inputs)
        return [convolve([tf.concat([x, x], 0), weights])[0][:1]]

    return kernel


@functools.cache
def _parameters(op_type: str) -> tuple[str, ...]:
    return tuple(inspect.signature(getattr(tf.raw_ops, op_type)).parameters)


def _needs_xla(op: Op) -> bool:
    """Keras compiles the convolutions for which TensorFlow may have no CPU kernel."""
    if op.type not in ("Conv2D", "Conv3D"):
        return False
    x, kernel = (tensor.shape or (None, None) for tensor in op.inputs)
    return op.attrs["data_format"].startswith("NC") or x[-1] != kernel[-2]


@functools.lru_cache(maxsize=64)
def _compiled(op_type: str, settings: str) -> Any:
    function = functools.partial(getattr(tf.raw_ops, op_type), **json.loads(settings))
    return tf.function(lambda **inputs: function(**inputs), jit_compile=True, autograph=False)
