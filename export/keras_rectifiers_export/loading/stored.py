"""Telling from its contents what kind of Keras file this is."""

import contextlib
import json
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from ..errors import UsageError, gist

CustomObjects = dict[str, Any]
Config = dict[str, Any]  # As JSON gives it.

NEEDS_TRUST = (
    "it holds a Python lambda, and loading that would run code from the file. If you trust the "
    "file, pass --trust-lambdas."
)
_WEIGHTS_ONLY = "holds weights only. Build the model, load them, and save it with model.save."


@dataclass(frozen=True)
class Stored:
    """`suffix` is the one that Keras expects of the format, and `version` that of its writer."""

    suffix: str
    version: tuple[int, ...]
    config: Config


def needs_import(name: str) -> str:
    return (
        f"it uses the custom layer or function {name!r}. Name the module that defines it with "
        "--import."
    )


def describe(path: Path) -> Stored:
    if not path.exists():
        raise UsageError(f"There is no file {path}. Check the path.")
    try:
        if path.is_dir():
            return _from_archive(path, path)
        if h5py.is_hdf5(path):
            return _from_hdf5(path)
        with path.open("rb") as file:
            start = file.read(40)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                return _from_archive(path, zipfile.Path(archive))
    except PermissionError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from error
    except (OSError, EOFError, json.JSONDecodeError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{path} is truncated or damaged ({gist(error)}). Save or copy it again."
        ) from error
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} only points to a file in Git LFS. Fetch it with `git lfs pull`.")
    raise _not_a_model(path)


def _not_a_model(path: Path) -> UsageError:
    return UsageError(
        f"{path} isn't a whole Keras model: a .keras file, an HDF5 file or a SavedModel folder. "
        "Save one with model.save('m.keras')."
    )


def _from_archive(path: Path, root: Path | zipfile.Path) -> Stored:
    if not (root / "config.json").exists() or not (root / "metadata.json").exists():
        raise _not_a_model(path)
    metadata, config = (
        json.loads((root / f"{n}.json").read_bytes()) for n in ("metadata", "config")
    )
    return Stored(".keras", _version(metadata.get("keras_version", "3")), config)


def _from_hdf5(path: Path) -> Stored:
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise UsageError(f"{path} {_WEIGHTS_ONLY}")
        if outside := next(_outside_data(file), None):
            raise UsageError(f"{path} takes {outside!r} from another file, which is never read.")
        version = _version(file.attrs.get("keras_version", "2"))
        return Stored(".h5", version, json.loads(file.attrs["model_config"]))


def _outside_data(file: Any) -> Iterator[str]:
    names: list[str] = []
    file.visit_links(names.append)
    for name in names:
        if isinstance(file.get(name, getlink=True), h5py.ExternalLink) or (
            isinstance(item := file.get(name), h5py.Dataset) and (item.external or item.is_virtual)
        ):
            yield name


def _version(text: str | bytes) -> tuple[int, ...]:
    text = text.decode() if isinstance(text, bytes) else str(text)
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def entries(item: Any) -> Iterator[Config]:
    """Every dict in a config, but for those that only say how the model was compiled."""
    if isinstance(item, dict):
        yield item
        item = [value for key, value in item.items() if key != "compile_config"]
    for inner in item if isinstance(item, list) else ():
        yield from entries(inner)


def members(root: Path | zipfile.Path, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The files of a .keras archive, zipped or not, each with its name there."""
    for member in root.iterdir():
        if member.is_dir():
            yield from members(member, f"{prefix}{member.name}/")
        else:
            yield prefix + member.name, member


@contextlib.contextmanager
def scratch_path(file: Stored) -> Iterator[Path]:
    """For a copy of the file, with the suffix by which Keras tells its format."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, f"model{file.suffix}")
