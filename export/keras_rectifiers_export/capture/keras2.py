"""Reading the .h5 files of Keras 2, so that they predict what they did there.

Keras 3's own reader stops at settings that it has dropped, and gives others a new meaning.
"""

import functools
import inspect
import json
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_rectifiers import inspection

from ..errors import gist

_MODELS = ("Functional", "Model", "Sequential")
_MERGES = ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract")
_MODEL_SETTINGS = ("batch_input_shape", "input_shape")
# These only matter in training, or were stored without ever being used.
_TRAINING_ENDINGS = ("_constraint", "_initializer", "_regularizer")
_UNUSED = {"implementation", "input_length", "key_shape", "query_shape", "value_shape", "module"}
_UNUSED |= {"function_type", "output_shape_module", "output_shape_type", "renorm_clipping", "fused"}
_UNUSED |= {
    "renorm_momentum",
    "unit_forget_bias",
    "synchronized",
    "autocast",
    "seed",
    "noise_shape",
}
_UNUSED |= {"trainable"}
# Keras 3 has no such settings, so they are read only with these values.
_ONLY: dict[str, Any] = {"groups": 1, "ragged": False, "renorm": False, "sparse": False}
_ONLY |= {"time_major": False, "use_bias": True, "unroll": False}
_ONLY |= {"virtual_batch_size": None, "adjustment": None}
# Their state isn't in their config and plain weights.
_UNREADABLE = ("IntegerLookup", "StringLookup", "TextVectorization", "TensorFlowOpLayer")
_OPERATORS: dict[str, Callable[..., Any]] = {
    "__operators__.add": lambda x, y: x + y,
    "__operators__.getitem": lambda tensor, slice_spec, var=None: tensor[slice_spec],
}
_SAFE_FUNCTIONS = set(
    "cast clip_by_value concat expand_dims identity reshape split squeeze stack tile "
    "transpose where zeros_like ones_like compat.v1.shape compat.v1.squeeze "
    "compat.v1.transpose linalg.matmul compat.v1.pad compat.v1.gather image.resize".split()
)


class Unreadable(Exception):
    """The reason that a Keras 2 file can't be given its old meaning."""


def hard_sigmoid(x: Any) -> Any:
    """Keras 2's, with a slope of 0.2. Keras 3's has 1/6."""
    return ops.clip(0.2 * x + 0.5, 0, 1)


def version_of(path: Path) -> str:
    """The version of Keras that wrote an .h5 file."""
    with h5py.File(path, "r") as file:
        return _text(file.attrs.get("keras_version", "3"))


def load(path: Path, custom_objects: Mapping[str, Any]) -> Any:
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise Unreadable("it holds weights only")
        reader = _Reader(custom_objects)
        model = reader.layer(json.loads(_text(file.attrs["model_config"]), object_hook=_decode))
        for name in _names(file["model_weights"], "layer_names"):
            group = file["model_weights"][name]
            if names := _names(group, "weight_names"):
                arrays = [_array(group, weight) for weight in names]
                reader.assign(model.get_layer(reader.name(name)), names, arrays)
    return model


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _names(group: Any, key: str) -> list[str]:
    """A long list is stored in pieces: key0, key1 and so on."""
    keys = [key] if key in group.attrs else [f"{key}{i}" for i in range(len(group.attrs))]
    return [_text(name) for k in keys for name in group.attrs.get(k, ())]


def _array(group: Any, name: str) -> np.ndarray:
    data = group[name]
    if data.external or data.is_virtual or data.file != group.file:
        raise Unreadable(f"the weight {name!r} points to another file")
    return np.asarray(data)


def _decode(item: dict[str, Any]) -> Any:
    kind = item.get("class_name")
    if kind in ("__tuple__", "TensorShape"):
        return item["items"] and tuple(item["items"])
    if item.keys() == {"start", "stop", "step"}:
        return slice(item["start"], item["stop"], item["step"])
    return Ellipsis if kind == "__ellipsis__" else item


def _without_mask(x: Any) -> Any:
    return tf.reshape(x, tf.shape(x))  # The mask is an attribute of the tensor that came in.


class _Merge(layers.Layer):
    """Keras 2 merged masked steps like any others, and kept a step only if every mask did."""

    def __init__(self, merge: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.merge, self.supports_masking = merge, True

    def call(self, inputs: list[Any]) -> Any:
        return self.merge(list(map(_without_mask, inputs)))

    def compute_mask(self, inputs: list[Any], masks: list[Any]) -> Any:
        if all(mask is None for mask in masks):
            return None
        count = len(inputs[0].shape)
        if (axis := getattr(self.merge, "axis", -1) % count) == count - 1:
            return functools.reduce(ops.logical_and, (m for m in masks if m is not None))
        pairs = zip(inputs, masks, strict=True)
        # Keras 3 would number it `concatenate_1`, which may be a layer's name in the file.
        join = layers.Concatenate(axis, name=f"joined_masks_{keras.backend.get_uid('masks')}")
        return join([ops.ones_like(x[..., 0], "bool") if m is None else m for x, m in pairs])


class _TensorFlowOp(layers.Layer):
    """A TensorFlow function that Keras 2 let a functional model call directly."""

    def __init__(self, function: str, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        module = function.rpartition(".")[0]
        # The name comes from the file, which mustn't get to read or write others.
        if not (function in _OPERATORS or function in _SAFE_FUNCTIONS or module in ("math", "nn")):
            raise Unreadable(f"it calls tf.{function}")
        self.function = _OPERATORS.get(function) or operator.attrgetter(function)(tf)

    def apply(self, first: Any, settings: Mapping[str, Any]) -> Any:
        """A layer takes tensors only, so the other arguments wait here."""
        self._arguments = lambda: (first, {k: v for k, v in settings.items() if k != "name"})
        tensors: list[Any] = []
        _substituted(self._arguments(), tensors.append)
        return self(tensors)

    def call(self, tensors: list[Any]) -> Any:
        given = iter(tensors)
        first, settings = _substituted(self._arguments(), lambda _: next(given))
        return self.function(first, **settings)


def _substituted(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, slice):
        return slice(*_substituted((item.start, item.stop, item.step), change))
    if isinstance(item, dict):
        return {key: _substituted(value, change) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return type(item)(_substituted(x, change) for x in item)
    return change(item) if keras.backend.is_keras_tensor(item) else item


class _Reader:
    def __init__(self, custom_objects: Mapping[str, Any]) -> None:
        self.custom = {**keras.saving.get_custom_objects(), **custom_objects}

    @staticmethod
    def name(old: str) -> str:
        return old.replace("/", "_")  # Keras 3 allows no slash, and DenseNet's names have them.

    def layer(self, entry: Mapping[str, Any]) -> Any:
        kind, config = entry["class_name"], entry["config"]
        if kind in _MODELS:
            return self._sequential(config) if kind == "Sequential" else self._functional(config)
        name = self.name(config.get("name", kind))
        if kind in ("TFOpLambda", "SlicingOpLambda"):
            return _TensorFlowOp(config["function"], name=name)
        if kind == "Identity":
            return layers.Lambda(_without_mask, name=name)
        if kind == "ThresholdedReLU":
            return layers.ReLU(threshold=config["theta"], name=name)
        cls = self.custom.get(kind) or getattr(layers, kind, None)
        if kind == "Lambda" or kind in _UNREADABLE:
            raise Unreadable(f"the layer {name!r} is a {kind}")
        if cls is None:
            raise Unreadable(f"it uses the custom layer {kind!r}: name its module with --import")
        settings = {k: v for k, v in config.items() if k not in _MODEL_SETTINGS} | {"name": name}
        if isinstance(policy := settings.get("dtype"), Mapping):
            settings["dtype"] = policy["config"]["name"]
        try:
            if kind in self.custom:
                return cls.from_config(settings)
            layer = cls(**self._modernized(cls, settings))
        except (TypeError, ValueError) as error:
            raise Unreadable(f"Keras 3 can't make the layer {name!r}: {gist(error)}") from error
        if isinstance(layer, layers.RNN | layers.Bidirectional | layers.TimeDistributed):
            layer.supports_masking = True  # Keras 3.16's drop the mask, and Keras 2's passed it on.
        layer.trainable = config.get("trainable", True)
        if isinstance(layer, layers.Normalization | layers.Rescaling):
            layer.supports_masking = False
        return _Merge(layer, name=name) if kind in _MERGES else layer

    def _modernized(self, cls: type, config: dict[str, Any]) -> dict[str, Any]:
        accepted = {*inspect.signature(cls.__init__).parameters, "dtype", "name"}  # type: ignore[misc]
        if issubclass(cls, layers.RNN):
            accepted |= {"zero_output_for_mask"}
        if cls is layers.LeakyReLU:
            config["negative_slope"] = config.pop("alpha", 0.3)
        if cls in (layers.GRU, layers.GRUCell):
            config.setdefault("reset_after", False)
        if cls is layers.BatchNormalization and isinstance(config.get("axis"), list):
            (config["axis"],) = config["axis"]
        if cls is layers.Attention and config.pop("causal", False):
            raise ValueError("causal=True")
        settings = {}
        for key, value in config.items():
            if key in _UNUSED or key.endswith(_TRAINING_ENDINGS):
                continue
            if key not in accepted:
                if key not in _ONLY or value != _ONLY[key]:
                    raise ValueError(f"{key}={value!r}")
            elif key in ("layer", "backward_layer", "cell"):
                settings[key] = value and self.layer(value)
            elif key == "cells":
                settings[key] = list(map(self.layer, value))
            else:
                settings[key] = self._activation(value) if key.endswith("activation") else value
        return settings

    def _activation(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            is_layer = value["class_name"] != "function"
            return self.layer(value) if is_layer else self._activation(value["config"])
        if value == "hard_sigmoid" or value in self.custom:
            return self.custom.get(value, hard_sigmoid)
        if value is not None and not hasattr(keras.activations, value):
            raise Unreadable(
                f"it uses the custom function {value!r}: name its module with --import"
            )
        return value

    def _input(self, config: Mapping[str, Any], name: str) -> Any:
        dtype = config.get("dtype")
        dtype = dtype if isinstance(dtype, str) else "float32"
        return keras.Input(
            batch_shape=config["batch_input_shape"], dtype=dtype, name=self.name(name)
        )

    def _sequential(self, config: Any) -> Any:
        entries = config if isinstance(config, list) else config["layers"]
        first, settings = entries[0]["config"], {} if isinstance(config, list) else config
        steps = [self.layer(entry) for entry in entries if entry["class_name"] != "InputLayer"]
        name = first["name"] + ("" if entries[0]["class_name"] == "InputLayer" else "_input")
        if shape := first.get("batch_input_shape") or settings.get("build_input_shape"):
            steps.insert(0, self._input({**first, "batch_input_shape": shape}, name))
        return keras.Sequential(steps, name=settings.get("name"))

    def _functional(self, config: Mapping[str, Any]) -> Any:
        entries = {entry["name"]: entry for entry in config["layers"]}
        results: dict[str, list[Any]] = {}
        made = {}
        for name, entry in entries.items():
            if entry["class_name"] == "InputLayer":
                results[name] = [self._input(entry["config"], name)]
            else:
                made[name] = self.layer(entry)
                # A nested model counts its own construction as its first call.
                built = entry["class_name"] in _MODELS and getattr(made[name], "built", False)
                results[name] = [None] if built and self._counts_itself(name, config) else []

        def is_reference(item: Any) -> bool:
            is_list = isinstance(item, list | tuple) and len(item) in (3, 4)
            return (
                is_list
                and isinstance(item[0], str)
                and (item[0] in entries or item[0] == "_CONSTANT_VALUE")
            )

        def resolve(item: Any, settings: dict[str, Any]) -> Any:
            if is_reference(item):
                if len(item) == 4:
                    settings.update({k: resolve(v, {}) for k, v in item[3].items()})
                if item[0] == "_CONSTANT_VALUE":
                    return item[2]
                return keras.tree.flatten(results[item[0]][item[1]])[item[2]]
            if isinstance(item, slice):
                return slice(*(resolve(n, {}) for n in (item.start, item.stop, item.step)))
            if isinstance(item, Mapping):
                return {key: resolve(value, settings) for key, value in item.items()}
            return (
                type(item)(resolve(x, settings) for x in item)
                if isinstance(item, list | tuple)
                else item
            )

        waiting = {name: list(entries[name]["inbound_nodes"]) for name in made}
        while any(waiting.values()):
            before = sum(map(len, waiting.values()))
            for name, calls in waiting.items():
                while calls:
                    settings: dict[str, Any] = {}
                    try:
                        inputs = resolve(calls[0], settings)
                    except IndexError:  # A shared layer's later call needs one still to come.
                        break
                    calls.pop(0)
                    results[name].append(_call(made[name], inputs, settings))
            if sum(map(len, waiting.values())) == before:
                raise Unreadable("its layers don't connect")
        inputs, outputs = (
            _unwrapped(resolve(config[key], {})) for key in ("input_layers", "output_layers")
        )
        return keras.Model(inputs, outputs, name=self.name(config.get("name", "model")))

    @staticmethod
    def _counts_itself(name: str, config: Mapping[str, Any]) -> bool:
        entry = next(entry for entry in config["layers"] if entry["name"] == name)
        uses = json.dumps(
            [[e["inbound_nodes"] for e in config["layers"]], config["output_layers"]], default=str
        )
        return f"[{json.dumps(name)}, 0, " not in uses and bool(entry["inbound_nodes"])

    def assign(self, layer: Any, names: list[str], arrays: list[np.ndarray]) -> None:
        weights = _in_stored_order(layer, names)
        if [tuple(w.shape) for w in weights] != [array.shape for array in arrays]:
            raise Unreadable(f"the weights of {layer.name!r} don't fit the layer in Keras 3")
        for weight, array in zip(weights, arrays, strict=True):
            weight.assign(array)
        for inner in (layer, *inspection.walk(layer).values()):
            if isinstance(inner, layers.Normalization):
                inner.finalize_state()


def _in_stored_order(layer: Any, names: list[str]) -> list[Any]:
    """Keras 2 stored a nested model's trainable weights first, unless all of it was frozen.

    A file doesn't always say what was frozen, so the order is the one that its names bear out.
    """

    def agrees(weights: list[Any]) -> bool:
        stems = [name.rpartition("/")[2].partition(":")[0] for name in names]
        return len(weights) == len(stems) and all(
            w.name in s for w, s in zip(weights, stems, strict=True)
        )

    split = layer.trainable_weights + layer.non_trainable_weights
    if not isinstance(layer, keras.Model):
        return split
    by_layer = [
        w for x in inspection.walk(layer).values() if not inspection.children(x) for w in x.weights
    ]
    return next((order for order in (split, by_layer) if agrees(order)), split)


def _unwrapped(items: Any) -> Any:
    return items[0] if isinstance(items, list) and len(items) == 1 else items


def _call(layer: Any, inputs: Any, settings: dict[str, Any]) -> Any:
    if isinstance(layer, _TensorFlowOp):
        return layer.apply(_unwrapped(inputs), settings)
    inputs = _unwrapped(inputs)
    if isinstance(layer, layers.RNN | layers.Bidirectional) and isinstance(inputs, list):
        inputs, settings = inputs[0], settings | {"initial_state": inputs[1:]}
    return layer(inputs, **settings)
