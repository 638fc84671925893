"""Looking inside a model through Keras's public surface: its layers, and their calls."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras

Layer = Any


def children(layer: Layer) -> list[Layer]:
    """The layers that `layer` holds directly."""
    held = layer.layers if isinstance(layer, keras.Model) else _layers_in(vars(layer))
    unique = {id(child): child for child in held if child is not layer}
    return [child for child in unique.values() if not isinstance(child, keras.layers.InputLayer)]


def _layers_in(value: object) -> Iterator[Layer]:
    if isinstance(value, keras.layers.Layer):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _layers_in(item)


def walk(model: Layer) -> dict[str, Layer]:
    """Every layer inside `model`, once, parents first, by a path such as "encoder/dense"."""
    found: dict[str, Layer] = {}
    seen = {id(model)}

    def visit(parent: Layer, prefix: str) -> None:
        for layer in children(parent):
            if id(layer) not in seen:
                seen.add(id(layer))
                path = prefix + layer.name
                while path in found:  # Only a functional model demands unique names.
                    path += "'"
                found[path] = layer
                visit(layer, path + "/")

    visit(model, "")
    return found


@contextlib.contextmanager
def intercept(layers: Iterable[Layer], around: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, each layer runs `around(layer, call, *args, **kwargs)` for its `call`."""
    with contextlib.ExitStack() as restore:
        for layer in layers:
            attributes: dict[str, Any] = layer.__dict__
            if "call" in attributes:
                restore.callback(attributes.__setitem__, "call", attributes["call"])
            else:
                restore.callback(attributes.pop, "call")
            wrapper = functools.partial(around, layer, layer.call)
            attributes["call"] = functools.update_wrapper(wrapper, layer.call)
        yield
