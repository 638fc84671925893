"""Copying a trained model, whatever its classes."""

import inspect
import tempfile
from typing import Any

import keras

from . import slots
from .identify import is_from_keras, is_stock, name_of
from .inspection import Layer, children, walk

_PLAIN = (bool, int, float, str, type(None))


def copy_of(model: Layer) -> Layer:
    """A model of the same class, with the same weights, flags and vocabularies in new variables."""
    layers = [model, *walk(model).values()]
    custom = {type(x).__name__: type(x) for x in layers if not is_stock(x)}
    copier = _Copier()
    with keras.saving.custom_object_scope(custom), slots.blank_weights():
        result = copier.copy_once(model)
    if shared := set(map(id, layers)) & set(map(id, walk(result).values())):
        name = next(layer.name for layer in layers if id(layer) in shared)
        raise ValueError(
            f"Can't copy the layer {name!r}: its holder's config brings back that very layer. "
            "Make it in the holder's __init__, or pass it as an argument that get_config returns."
        )
    _copy_state(model, result, set())
    return result


def completed(config: dict[str, Any], layer: Layer) -> dict[str, Any]:
    """`config` with the arguments that it forgot, as keras-hub's Llama does its tied embeddings."""
    if hasattr(type(layer), "original") and "edits" in config:
        return config
    own, parameters = slots.attributes(layer), inspect.signature(type(layer).__init__).parameters
    return config | {
        name: own[name]
        for name, parameter in parameters.items()
        if name in own.keys() - config.keys()
        and isinstance(own[name], _PLAIN)
        and type(own[name]) is type(parameter.default)
        and own[name] != parameter.default
    }


def _is_graph(layer: Layer) -> bool:
    """A model that is no more than its layers."""
    return is_from_keras(layer) and isinstance(layer, keras.Sequential | keras.Function)


class _Copier:
    def __init__(self) -> None:
        self.copies: dict[int, Layer] = {}

    def copy_once(self, layer: Layer) -> Layer:
        """Shared layers stay shared."""
        if id(layer) not in self.copies:
            self.copies[id(layer)] = self._rebuild(layer)
        return self.copies[id(layer)]

    def _rebuild(self, layer: Layer) -> Layer:
        if _is_graph(layer):
            return keras.models.clone_model(layer, clone_function=self.copy_once)
        try:
            config = dict(layer.get_config())
            if not is_stock(layer):
                config = completed(config, layer)
            if type(layer) is keras.layers.Lambda:  # Its config can't bring back a Python lambda.
                shape = config.get("output_shape")
                config |= {
                    "function": layer.function,
                    "arguments": layer.arguments,
                    "mask": layer.mask,
                }
                return keras.layers.Lambda(
                    **config | {"output_shape": None if isinstance(shape, dict) else shape}
                )
            if is_stock(layer) and "activation" in config:
                owner: Any = getattr(layer, "cell", layer)
                config["activation"] = owner.activation
            return type(layer).from_config({k: self._own(v) for k, v in config.items()})
        except (TypeError, NotImplementedError, AttributeError) as error:
            raise ValueError(
                f"Can't copy the layer {layer.name!r}. Give {type(layer).__name__} a get_config "
                "from which from_config can make it again, as saving the model needs too."
            ) from error

    def _own(self, value: Any) -> Any:
        """A config's value, with copies of the layers that it holds as they are."""
        if isinstance(value, keras.layers.Layer):
            return self.copy_once(value)
        if isinstance(value, list | tuple) and any(
            isinstance(x, keras.layers.Layer) for x in value
        ):
            return list(map(self._own, value))
        return value


def _copy_state(old: Layer, new: Layer, done: set[int]) -> None:
    if id(new) in done:
        return
    done.add(id(new))
    if old.trainable != new.trainable:
        new.trainable = old.trainable  # It spreads inwards, so the inner layers come after.
    if old.built and not new.built and old.get_build_config():
        new.build_from_config(old.get_build_config())
        new.built = True
    if not is_stock(old):  # Settings that were changed after construction.
        own = slots.attributes(old)
        plain = {
            k: v
            for k, v in own.items()
            if isinstance(v, _PLAIN) or (name_of(v) and not isinstance(v, keras.Operation))
        }
        new.__dict__.update(
            {
                k: v
                for k, v in plain.items()
                if not isinstance(getattr(new, k, None), keras.Operation)
            }
        )
    if old.quantization_mode and not new.quantization_mode and not children(old):
        new.quantize(old.quantization_mode)
    elif old.dtype_policy != new.dtype_policy and not old.quantization_mode:
        new.dtype_policy = old.dtype_policy
    inner = children(old), children(new)
    if [type(x).__name__ for x in inner[0]] != [type(x).__name__ for x in inner[1]]:
        raise ValueError(
            f"Can't copy the layer {old.name!r}: made again from its config and built, it holds "
            "other layers. Make them in __init__ or build, from arguments that get_config returns."
        )
    # The steps that saving and loading take, so that adapted layers come across whole.
    store: dict[str, Any] = {}
    old.save_own_variables(store)
    new.load_own_variables(store)
    if hasattr(old, "save_assets"):
        with tempfile.TemporaryDirectory() as folder:
            old.save_assets(folder)
            new.load_assets(folder)
    for a, b in zip(*inner, strict=True):
        _copy_state(a, b, done)
    for old_weight, new_weight in zip(_own_weights(old), _own_weights(new), strict=True):
        new_weight.trainable = old_weight.trainable


def _own_weights(layer: Layer) -> list[Any]:
    inner = {id(weight) for child in children(layer) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]
