"""Where a layer holds things, and changing that once the layer is built.

Keras has no public way to list a layer's own attributes apart from its bookkeeping, to give a
built layer a new sublayer, to change a node of a graph, to read a tensor's mask, or to build a
layer without drawing its weights. All that reaches past it is here.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import keras

from .inspection import Layer, replaced

# From a layer to something inside it: attribute names, and the indices and keys of containers.
Address = tuple[str | int, ...]

_WIRING = ("_inbound_nodes", "_outbound_nodes", "_parent_path", "_path")
_blanking = threading.RLock()


@functools.cache
def _bookkeeping() -> frozenset[str]:
    x = keras.Input((1,), name="x")
    layer = keras.layers.Identity(name="y")
    model = keras.Model(x, layer(x), name="model")
    model.compile(keras.optimizers.SGD(name="sgd"))
    examples = (layer, model, keras.Sequential([x, layer], name="stack"))
    return frozenset(key for example in examples for key in vars(example)) | {"history", "call"}


def attributes(layer: Layer) -> dict[str, Any]:
    own = {**vars(layer).get("_modules", {}), **vars(layer)}  # PyTorch keeps sublayers apart.
    return {
        key: value
        for key, value in own.items()
        if key not in _bookkeeping() and not key.startswith("_self_")
    }


def held_by(layer: Layer) -> Iterator[tuple[Address, Any]]:
    """Every layer, op and function that `layer` holds itself."""
    if isinstance(layer, keras.Sequential):
        yield from ((("layers", i), inner) for i, inner in enumerate(layer.layers))
    elif isinstance(layer, keras.Function):
        yield from ((("operations", i), inner) for i, inner in enumerate(layer.operations))
    for name, value in attributes(layer).items():
        yield from _inside((name,), value)


def _inside(address: Address, value: Any) -> Iterator[tuple[Address, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(key, str | int) and not isinstance(item, str | int):
                yield from _inside((*address, key), item)
    elif callable(value) and not isinstance(value, type):
        yield address, value


def mask_of(x: Any) -> Any:
    return getattr(x, "_keras_mask", None)


def follow(start: Any, address: Sequence[str | int]) -> Any:
    for step in address:
        start = getattr(start, str(step)) if isinstance(start, keras.Operation) else start[step]
    return start


def _with(container: Any, address: Sequence[str | int], item: Any) -> Any:
    """A plain copy of `container` that has `item` at `address`."""
    if not address:
        return item
    copy: Any = dict(container) if isinstance(container, Mapping) else list(container)
    copy[address[0]] = _with(container[address[0]], address[1:], item)
    if isinstance(container, tuple):
        return container._make(copy) if hasattr(container, "_make") else tuple(copy)
    return copy


@contextlib.contextmanager
def lent(layer: Layer, address: Address, item: Any) -> Iterator[None]:
    """Inside the block, the layer finds `item` at `address`. Keras doesn't track it."""
    name = str(address[0])
    with replaced(vars(layer), name, _with(getattr(layer, name), address[1:], item)):
        yield


@contextlib.contextmanager
def _unlocked(layer: Layer) -> Iterator[Any]:
    tracker, was_locked = layer._tracker, layer._tracker.locked
    tracker.unlock()
    try:
        yield tracker
    finally:
        tracker.locked = was_locked


def put(layer: Layer, address: Address, item: Layer) -> None:
    name = str(address[0])
    with _unlocked(layer) as tracker:
        tracker.untrack(follow(layer, address))
        setattr(layer, name, _with(getattr(layer, name), address[1:], item))


def turn_into(old: Any, new: Layer, holder: Layer) -> None:
    """Make `old` the layer `new`, so that every graph, list and closure that has it follows."""
    wiring = {key: vars(old)[key] for key in _WIRING if key in vars(old)}
    vars(old).clear()
    old.__class__ = type(new)
    vars(old).update(vars(new) | wiring)
    if "mask" not in inspect.signature(new.call).parameters:
        for node in old._inbound_nodes:  # Keras records a mask for a Lambda, even a missing one.
            node.arguments.kwargs.pop("mask", None)
    if not any(old is inner for inner in holder._layers):  # It was an op.
        holder._layers.append(old)


@contextlib.contextmanager
def blank_weights() -> Iterator[None]:
    """Inside the block, this thread's new kernels are zeros. Drawing them is half a copy's cost."""
    owner = threading.get_ident()
    random = (keras.initializers.VarianceScaling, keras.initializers.RandomNormal)

    def blank(layer: Layer, *args: Any, **options: Any) -> Any:
        if threading.get_ident() == owner and isinstance(options.get("initializer"), random):
            options["initializer"] = "zeros"
        return add_weight(layer, *args, **options)

    with _blanking:
        add_weight = keras.layers.Layer.add_weight
        with mock.patch.object(keras.layers.Layer, "add_weight", blank):
            yield
