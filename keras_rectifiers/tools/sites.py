"""Finding every place where a model applies an activation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import keras

from .identify import is_from_keras, name_of, names_in_code
from .inspection import Layer, children, is_plain_model


@dataclass(frozen=True)
class Site:
    """One use of an activation.

    Attributes:
        name: What it computes, such as "relu", "relu6" or "gelu_tanh". A function that we don't
            know is "custom".
        path: The name of `layer`, after those of the layers and models that hold it.
        layer: The activation layer, or the layer that applies the activation.
        role: "layer" if `layer` is the activation, "argument" for its `activation=`, and "code"
            if its own code calls one.
        replaceable: False inside a subclassed layer, whose construction we can't repeat.
        recurrent: Whether it is applied at every step of an RNN.
    """

    name: str
    path: str
    layer: Layer
    role: Literal["layer", "argument", "code"]
    replaceable: bool
    recurrent: bool


def find_sites(model: Layer) -> list[Site]:
    """Every use of an activation in `model`, once."""
    found: dict[tuple[int, str], Site] = {}
    for site in _visit(model, "", True, False):
        key = (id(site.layer), site.name)
        # A shared layer is replaceable only if all of its uses are.
        if key not in found or (found[key].replaceable and not site.replaceable):
            found[key] = site
    return list(found.values())


def _visit(layer: Layer, path: str, replaceable: bool, recurrent: bool) -> Iterator[Site]:
    def site(name: str, role: Any, replaceable: bool = replaceable) -> Site:
        return Site(name, path or layer.name, layer, role, replaceable, recurrent)

    if name := name_of(layer):
        yield site(name, "layer")
        return
    if not isinstance(layer, keras.layers.Layer):
        return
    # An RNN's `activation` is its cell's.
    holds_one = is_from_keras(layer) and not isinstance(layer, keras.layers.RNN)
    own = getattr(layer, "activation", None) if holds_one else None
    if own is not None and own is not keras.activations.linear:
        role = "layer" if type(layer) is keras.layers.Activation else "argument"
        yield site(name_of(own) or "custom", role)
    yield from (site(name, "code", False) for name in sorted(_hidden_names(layer, own)))

    inner = [child for child in children(layer) if child is not own or not name_of(own)]
    open_to_us = inner if is_plain_model(layer) else wrapped_layers(layer)
    if is_plain_model(layer) and not isinstance(layer, keras.Sequential):
        inner = open_to_us = layer.operations
    reachable = set(map(id, open_to_us))
    recurrent |= isinstance(layer, keras.layers.RNN)
    for child in inner:
        child_path = f"{path}/{child.name}" if path else child.name
        yield from _visit(child, child_path, replaceable and id(child) in reachable, recurrent)


def wrapped_layers(layer: Layer) -> list[Layer]:
    attributes = ("layer", "forward_layer", "backward_layer", "cell", "cells")
    held = [getattr(layer, name, None) for name in attributes] if is_from_keras(layer) else []
    return [item for item in keras.tree.flatten(held) if item is not None]


def _hidden_names(layer: Layer, own: Any) -> set[str]:
    """The activations that a layer applies in code that we can read but not change."""
    if type(layer) is keras.layers.Lambda:
        return names_in_code(layer.function)
    if is_from_keras(layer):
        return set() if own is None or name_of(own) else names_in_code(own)
    classes = [cls for cls in type(layer).__mro__ if not cls.__module__.startswith("keras.")]
    methods = [f for cls in classes for key, f in vars(cls).items() if key != "__init__"]
    stored = [
        name_of(item)
        for key, item in vars(layer).items()
        if callable(item)
        and not isinstance(item, keras.Operation)
        and key != "recurrent_activation"
    ]
    # `self.relu` in the code may be a sublayer, which is a site of its own.
    mentioned = {name for f in methods for name in names_in_code(f) if not hasattr(layer, name)}
    return mentioned | set(filter(None, stored))
