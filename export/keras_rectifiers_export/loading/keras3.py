"""Loading the files of Keras 3, its early releases included."""

import functools
import inspect
from collections.abc import Collection
from typing import Any

import keras
import numpy as np

import keras_rectifiers  # noqa: F401 (registers the layers)

from ..errors import UsageError
from . import functions, stored
from .stored import Config, CustomObjects, Stored

# What early releases wrote and Keras no longer reads.
_RENAMED = {"IdentityInitializer": "Identity", "OrthogonalInitializer": "Orthogonal"}
_DROPPED = {"RandomRotation": "value_range"}  # It was never used.
# Some releases stored one of TensorFlow's functions by its name alone. These can be no other.
_BARE_NAMES = ("log_softmax_v2", "softmax_v2")


def load(file: Stored, custom_objects: CustomObjects, trust_lambdas: bool) -> Any:
    known = {*custom_objects, *keras.saving.get_custom_objects()}
    config, custom_objects = stored.without_compiling(file.config), dict(custom_objects)
    for entry in stored.entries(config):
        _upgrade(entry)
        if functions.is_function(entry) and (function := functions.from_tensorflow(entry, known)):
            functions.hand_over(entry, function, custom_objects)
        elif not trust_lambdas:
            _screen(entry, known)
    options = {"custom_objects": custom_objects, "compile": False, "safe_mode": not trust_lambdas}
    # Keras itself leaves out how the outermost model was compiled.
    is_unchanged = config | {"compile_config": None} == file.config | {"compile_config": None}
    if is_unchanged and file.is_whole and (file.path.suffix == file.suffix or file.path.is_dir()):
        return keras.saving.load_model(file.path, **options)
    with stored.scratch_path(file) as copied:
        stored.copy_with(config, file, copied)
        return keras.saving.load_model(copied, **options)


def _upgrade(entry: Config) -> None:
    if entry.get("activation") in _BARE_NAMES:
        name = entry["activation"]
        entry["activation"] = {"module": "tensorflow", "class_name": "function", "config": name}
    kind = entry.get("class_name")
    if not isinstance(kind, str) or not str(entry.get("module", "keras")).startswith("keras"):
        return
    if kind in _RENAMED:
        entry.update(class_name=_RENAMED[kind], registered_name=None)
        if "module" in entry:
            entry["module"] = "keras.initializers"
    elif kind in _DROPPED:
        entry["config"].pop(_DROPPED[kind], None)
    elif kind == "RandomShear":
        for key in ("x_factor", "y_factor"):
            if np.min(factor := entry["config"][key]) < 0:  # f was stored as (−f, f).
                entry["config"][key] = max(factor)


def _screen(entry: Config, known: Collection[str]) -> None:
    """Safe mode lets a file name most of Keras's public functions. Only those that compute pass."""
    module = str(entry.get("module"))
    name = str(entry.get("config" if functions.is_function(entry) else "class_name"))
    if functions.is_function(entry) and name in known:
        return
    places = [module] if module.partition(".")[0] == "keras" else []
    if module == "builtins" and name not in functions.activations_in(keras.activations):
        places = [f"keras.{x}" for x in vars(keras) if inspect.ismodule(getattr(keras, x))]
    for place in places:
        found = _public(f"{place}.{name}")
        if inspect.isroutine(found) and not _only_computes(place, name):
            raise UsageError(stored.needs_import(name))


def _public(name: str) -> Any:
    return functools.reduce(
        lambda owner, part: getattr(owner, part, None), name.split(".")[1:], keras
    )


def _only_computes(module: str, name: str) -> bool:
    if module == "keras.activations":
        return name in functions.activations_in(keras.activations)
    is_plain = name.isidentifier() and not name.startswith("_")
    return is_plain and module.split(".")[1:2] in (["ops"], ["random"])
