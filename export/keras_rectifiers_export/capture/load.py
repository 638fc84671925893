"""Loading a saved Keras model for the command line, with a plain reason when that fails."""

import importlib
import json
import re
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

import keras_rectifiers  # noqa: F401 (registers the layers)

from ..errors import UsageError, gist
from . import keras2


def load_model(path: Path, imports: Sequence[str]) -> Any:
    """Load in Keras's safe mode, after importing the modules that define custom layers."""
    custom_objects: dict[str, Any] = {}
    for name in imports:
        custom_objects |= _import(name)
    if not path.exists():
        raise UsageError(f"There is no file {path}. Check the path.")
    if path.suffix not in (".keras", ".h5", ".hdf5") or path.name.endswith(".weights.h5"):
        raise UsageError(f"{path} isn't a whole Keras model. Save one with model.save('m.keras').")
    if path.suffix == ".keras" and path.is_file() and not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is truncated or isn't a .keras file. Save or copy it again.")
    try:
        if _keras_version(path).startswith(("1.", "2.")):
            return _from_keras_2(path, custom_objects)
        return keras.saving.load_model(path, custom_objects, compile=False, safe_mode=True)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Can't load {path}: {_explain(error)}") from error


def _keras_version(path: Path) -> str:
    if path.suffix != ".keras":
        return keras2.version_of(path)
    if path.is_dir():
        return "3"
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("metadata.json")).get("keras_version", "3")


def _from_keras_2(path: Path, custom_objects: dict[str, Any]) -> Any:
    if path.suffix == ".keras":
        raise UsageError(
            f"{path} is a Keras 2 file in the .keras format, which Keras 3 reads with other "
            "meanings. In Keras 2 (pip install tf-keras), load it and save it as an .h5 file."
        )
    try:
        return keras2.load(path, custom_objects)
    except Exception as error:
        raise UsageError(
            f"Can't read the Keras 2 file {path}: {gist(error)}. Build the same model in Keras 3, "
            f"give it these weights with model.load_weights({str(path)!r}), and save it as a "
            ".keras file. Keras 2's hard_sigmoid is keras.ops.clip(0.2 * x + 0.5, 0, 1) there."
        ) from error


def _import(name: str) -> dict[str, Any]:
    """Import a module, by name or by file, and return its own classes and functions."""
    file = Path(name)
    sys.path.insert(0, str(file.parent.resolve()))
    try:
        module = importlib.import_module(file.stem if file.suffix == ".py" else name)
    except Exception as error:
        raise UsageError(f"Can't import {name}: {gist(error)}. Check --import.") from error
    return {
        key: item
        for key, item in vars(module).items()
        if callable(item) and getattr(item, "__module__", "").startswith(module.__name__)
    }


def _explain(error: Exception) -> str:
    text = str(error)
    unknown = re.search(
        r"(?:Could not locate \w+|Could not deserialize \w+|Unknown [\w ]+:) '(.+?)'"
        r"|Could not interpret activation function identifier: (\w+)",
        text,
    )
    if unknown:
        return (
            f"it uses the custom layer or function {unknown[1] or unknown[2]!r}. "
            "Name the module that defines it with --import."
        )
    if "safe_mode" in text or "unsafe_deserialization" in text:
        return (
            "it holds a Python lambda, and loading that would run code from the file. If you trust "
            "it, load it in Python with safe_mode=False and call keras_rectifiers_export.to_onnx."
        )
    return f"{gist(error)}. If the file is damaged, save or copy it again."
