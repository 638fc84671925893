"""Pairing weights with their architecture, as `save_weights` and `to_json` leave them."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import h5py

from ..errors import UsageError

Config = dict[str, Any]

_LARGEST_JSON = 2**26
_MODELS = ("Functional", "Model", "Sequential")
_SUFFIXES = (".h5", ".hdf5")
# What people add to a model's name for its two files.
_ROLES = re.compile(r"[\W_]*(weights?|architecture|arch|config|structure|json)(?![a-z])|[\W_]+")


def read(file: Path) -> Config | None:
    """The model that a JSON file describes, if it does."""
    with contextlib.suppress(OSError, ValueError):
        if file.stat().st_size <= _LARGEST_JSON:
            config = json.loads(file.read_bytes())
            if isinstance(config, str):  # `json.dump(model.to_json(), file)` encodes it twice.
                config = json.loads(config)
            if isinstance(config, dict) and "class_name" in config and "config" in config:
                return config if config["class_name"] in _MODELS or "module" in config else None
    return None


def beside(weights: Path) -> Path:
    """The JSON file for these weights."""
    options = [file for file in sorted(weights.parent.glob("*.json")) if read(file)]
    if not options:
        raise UsageError(
            f"{weights} holds weights only. Put the JSON that model.to_json gives beside it. Or "
            "build the model, load them, and save it with model.save."
        )
    chosen = [file for file in options if _stem(file) == _stem(weights)]
    is_alone = len(options) == len(_weights_in(weights.parent)) == 1
    return _the_one(chosen or (options if is_alone else []), weights, options, ".json")


def weights_beside(description: Path) -> Path:
    options = _weights_in(description.parent)
    if not options:
        raise UsageError(
            f"{description} holds an architecture only. Put the .h5 file that "
            "model.save_weights writes beside it."
        )
    chosen = [file for file in options if _stem(file) == _stem(description)]
    is_alone = len(options) == len([x for x in description.parent.glob("*.json") if read(x)]) == 1
    return _the_one(chosen or (options if is_alone else []), description, options, ".h5")


def _the_one(chosen: list[Path], given: Path, options: list[Path], suffix: str) -> Path:
    """A guess could pair weights with another model of the same shapes, so none is made."""
    same = [file for file in chosen if file.stem == given.stem]
    if len(same or chosen) == 1:
        return (same or chosen)[0]
    raise UsageError(
        f"{given} holds only a part of a model, and it isn't clear if the rest is in "
        f"{' or '.join(file.name for file in (chosen or options)[:5])}. Copy the right one to "
        f"{given.with_suffix(suffix).name}."
    )


def _stem(file: Path) -> str:
    return _ROLES.sub("", file.stem.lower())


def _weights_in(folder: Path) -> list[Path]:
    found = []
    for file in sorted(folder.iterdir()):
        if file.suffix in _SUFFIXES and h5py.is_hdf5(file):
            with contextlib.suppress(OSError), h5py.File(file, "r") as opened:
                if "model_config" not in opened.attrs:
                    found.append(file)
    return found
