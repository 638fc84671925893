"""Loading the files of Keras 3, its early releases included."""

import copy
import json
import shutil
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

import keras_rectifiers  # noqa: F401 (registers the layers)

from . import stored
from .stored import Config, CustomObjects, Stored

# What early releases wrote and Keras no longer reads.
_RENAMED = {"IdentityInitializer": "Identity", "OrthogonalInitializer": "Orthogonal"}
_DROPPED = {"RandomRotation": "value_range"}  # It was never used.


def load(path: Path, file: Stored, custom_objects: CustomObjects, trust_lambdas: bool) -> Any:
    config = _upgraded(file.config)
    if config == file.config and (path.suffix == file.suffix or path.is_dir()):
        return keras.saving.load_model(path, custom_objects, False, safe_mode=not trust_lambdas)
    with stored.scratch_path(file) as copied:
        _copy_with(config, path, copied)
        return keras.saving.load_model(copied, custom_objects, False, safe_mode=not trust_lambdas)


def _upgraded(config: Config) -> Config:
    config = copy.deepcopy(config)
    for entry in stored.entries(config):
        kind = entry.get("class_name")
        if isinstance(kind, str) and str(entry.get("module", "keras")).startswith("keras"):
            if kind in _RENAMED:
                entry.update(class_name=_RENAMED[kind], registered_name=None)
                entry.update({"module": "keras.initializers"} if "module" in entry else {})
            elif kind in _DROPPED:
                entry["config"].pop(_DROPPED[kind], None)
            for key in ("x_factor", "y_factor") if kind == "RandomShear" else ():
                if np.min(factor := entry["config"][key]) < 0:  # f was stored as (−f, f).
                    entry["config"][key] = max(factor)
    return config


def _copy_with(config: Config, source: Path, target: Path) -> None:
    if target.suffix == ".h5":
        with h5py.File(shutil.copyfile(source, target), "r+") as file:
            file.attrs["model_config"] = json.dumps(config)
        return
    with zipfile.ZipFile(target, "w") as new:
        new.writestr("config.json", json.dumps(config))
        root = source if source.is_dir() else zipfile.Path(source)
        for name, member in stored.members(root):
            if name != "config.json":
                with member.open("rb") as old, new.open(name, "w", force_zip64=True) as copied:
                    shutil.copyfileobj(old, copied)
