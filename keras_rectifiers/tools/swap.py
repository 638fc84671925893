"""Replacing one activation by another throughout a trained model."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import keras

from ..activations import registry
from ..activations.base import Rectifier
from ..activations.trainable import TrainableRectifier
from .identify import KNOWN_NAMES, is_from_keras
from .inspection import Layer, children, walk
from .sites import Site, find_sites, is_plain_model, wrapped_layers

Selector = str | Iterable[str] | Callable[[Site], bool]


def swap_activations(model: Any, old: Selector, new: Any) -> Any:
    """A copy of `model`, trained weights included, with `new` wherever it applied `old`.

    Args:
        old: A name, several names, or a predicate that is given each `Site`.
        new: A name, or a layer to serve as a template. Each site gets its own instance, with
            fresh weights and its own seed.

    Raises:
        ValueError: Nothing matches, or a match can't be changed. No swap is ever partial.
    """
    template = _template(new)
    chosen = _choose(find_sites(model), old)
    if stuck := [site for site in chosen if not site.replaceable]:
        places = ", ".join(f"{site.name} in {site.path!r}" for site in stuck)
        raise ValueError(
            f"Can't swap {places}: subclassed layers and models, and Python functions, apply their "
            "activations in code. Change that code, or pass a predicate as `old` that leaves these "
            "places out by their `path`."
        )
    return _Copier(model, chosen, template).copy()


def _template(new: Any) -> Layer:
    if isinstance(new, keras.layers.Layer):
        return new
    if isinstance(new, str) and new in KNOWN_NAMES and new not in registry.names():
        return keras.layers.Activation(new)
    if not isinstance(new, str):
        raise ValueError(f"`new` must be a name or a layer instance. Received: new={new!r}")
    return registry.get(new)


def _choose(sites: list[Site], old: Selector) -> list[Site]:
    if isinstance(old, type | keras.layers.Layer):
        raise ValueError(f"`old` must be a name, names or a predicate. Received: old={old!r}")
    if callable(old):
        chosen = [site for site in sites if old(site)]
    else:
        wanted = {registry.normalize(name) for name in ([old] if isinstance(old, str) else old)}
        chosen = [site for site in sites if wanted & _spellings(site)]
    if not chosen:
        have = ", ".join(f"{name} ×{n}" for name, n in Counter(s.name for s in sites).items())
        raise ValueError(f"No activation matches {old!r}. The model has: {have or 'none'}.")
    return chosen


def _spellings(site: Site) -> set[str]:
    names = {site.name, "hard_silu" if site.name == "hard_swish" else site.name}
    if getattr(site.layer, "activation", None) is keras.activations.silu:
        names.add("swish")  # Keras keeps no record of which of its two names was typed.
    return set(map(registry.normalize, names))


class _Copier:
    """Rebuilds a model from its layers' configs, then copies their state across."""

    def __init__(self, model: Any, chosen: list[Site], template: Layer) -> None:
        self.model, self.template = model, template
        self.sites = {id(site.layer): (number, site) for number, site in enumerate(chosen)}
        self.copies: dict[int, tuple[Layer, Layer]] = {}

    def copy(self) -> Any:
        custom = {type(layer).__name__: type(layer) for layer in walk(self.model).values()}
        custom = {
            name: cls for name, cls in custom.items() if not cls.__module__.startswith("keras")
        }
        with keras.saving.custom_object_scope(custom):
            result = self._copy_once(self.model)
        pairs = list(self.copies.values())
        for old, new in reversed(pairs):  # Outer models first, as the flag spreads inwards.
            if is_plain_model(old):
                new.trainable, new.dtype_policy = old.trainable, old.dtype_policy
        for old, new in pairs:
            if isinstance(old, keras.layers.Layer) and not is_plain_model(old):
                self._copy_state(old, new)
        return result

    def _copy_once(self, layer: Layer) -> Layer:
        """Shared layers stay shared."""
        if id(layer) not in self.copies:
            self.copies[id(layer)] = (layer, self._rebuild(layer, self._copy_once))
        return self.copies[id(layer)][1]

    def _inside_a_wrapper(self, layer: Layer) -> Layer:
        """A wrapper makes its own copy of what it wraps, and gets its state with the wrapper's."""
        return self._rebuild(layer, self._inside_a_wrapper)

    def _rebuild(self, layer: Layer, copy_inner: Callable[[Layer], Layer]) -> Layer:
        if is_plain_model(layer):
            call = None if isinstance(layer, keras.Sequential) else _call
            return keras.models.clone_model(layer, clone_function=copy_inner, call_function=call)
        number, site = self.sites.get(id(layer), (0, None))
        if site is not None and site.role == "layer":
            return self._instance(site, number)
        try:
            config = layer.get_config()
            if type(layer) is keras.layers.Lambda:  # Its config can't bring back a Python lambda.
                shape = config.get("output_shape")
                config |= {"function": layer.function, "arguments": layer.arguments}
                config |= {
                    "mask": layer.mask,
                    "output_shape": None if isinstance(shape, dict) else shape,
                }
                return keras.layers.Lambda(**config)
            if is_from_keras(layer):
                config |= self._changes(layer, config)
            return type(layer).from_config(config)
        except (TypeError, NotImplementedError) as error:
            raise ValueError(
                f"Can't copy the layer {layer.name!r}. Give {type(layer).__name__} a get_config "
                "from which from_config can make it again, as saving the model needs too."
            ) from error

    def _changes(self, layer: Layer, config: dict[str, Any]) -> dict[str, Any]:
        """The entries of a Keras layer's config that hold an activation or another layer."""
        serialize = keras.saving.serialize_keras_object
        if "activation" in config:
            holder: Layer = getattr(layer, "cell", layer)  # An LSTM or GRU speaks for its cell.
            if id(holder) in self.sites:
                number, site = self.sites[id(holder)]
                return {"activation": serialize(self._instance(site, number))}
            is_layer = isinstance(holder.activation, keras.layers.Layer)
            return {} if is_layer else {"activation": holder.activation}
        inner = [serialize(self._inside_a_wrapper(item)) for item in wrapped_layers(layer)]
        if "cells" in config:
            return {"cells": inner}
        keys = [key for key in ("layer", "backward_layer", "cell") if key in config]
        return dict(zip(keys, inner, strict=True)) if inner else {}

    def _instance(self, site: Site, number: int) -> Layer:
        old, config = site.layer, self.template.get_config()
        if isinstance(old, keras.layers.Layer):
            config |= {"dtype": old.dtype_policy, "trainable": old.trainable}
            if old.quantization_mode:
                config["dtype"] = old.compute_dtype
        else:  # An op computes in whatever it is given.
            dtype = old.input.dtype
            config["dtype"] = f"mixed_{dtype}" if dtype.endswith("16") else dtype
        config["name"] = old.name if site.role == "layer" else f"{old.name}_activation"
        if site.role == "layer" and getattr(old, "activity_regularizer", None):
            config["activity_regularizer"] = old.activity_regularizer
        if config.get("seed") is not None:
            config["seed"] += number
        per_channel = isinstance(self.template, TrainableRectifier) and config["axis"] is not None
        if per_channel:  # Keras never builds an `activation=`, so it needs to be told.
            config["channels"] = _width(old, config["axis"]) if site.role == "argument" else None
        return type(self.template).from_config(config)

    def _copy_state(self, old: Layer, new: Layer) -> None:
        new.trainable = old.trainable
        site = self.sites.get(id(old), (0, None))[1]
        if site is not None and site.role == "layer":
            return
        old_inner, new_inner = children(old), children(new)
        if site is not None:
            old_inner = [layer for layer in old_inner if layer is not old.activation]
            new_inner = [layer for layer in new_inner if layer is not new.activation]
        if old.built and not new.built:  # An `activation=` layer that was built by its first call.
            new.build_from_config(old.get_build_config())
        # The steps that saving and loading take, so that adapted layers come across whole.
        store: dict[str, Any] = {}
        old.save_own_variables(store)
        new.load_own_variables(store)
        if hasattr(old, "save_assets"):
            with tempfile.TemporaryDirectory() as folder:
                old.save_assets(folder)
                new.load_assets(folder)
        for pair in zip(old_inner, new_inner, strict=True):
            self._copy_state(*pair)
        for old_weight, new_weight in zip(_own_weights(old), _own_weights(new), strict=True):
            new_weight.trainable = old_weight.trainable


def _call(layer: Layer, *args: Any, **kwargs: Any) -> Any:
    if isinstance(layer, Rectifier):  # Keras may have recorded a mask for the Lambda it replaces.
        kwargs.pop("mask", None)
    return layer(*args, **kwargs)


def _own_weights(layer: Layer) -> list[Any]:
    inner = {id(weight) for child in children(layer) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def _width(layer: Layer, axis: int) -> int | None:
    if axis == -1 and hasattr(layer, "units"):
        return layer.units
    shape = (layer.get_build_config() or {}).get("input_shape")
    return None if shape is None else layer.compute_output_shape(shape)[axis]
