"""Renaming the weights in Keras 2's zips, where tf-keras no longer finds them."""

import re
import shutil
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import h5py

from . import stored

_OLD_LAYERS = "_layer_checkpoint_dependencies"  # What Keras 2.13 called a model's layers.


def mend(archive: Path) -> None:
    """`archive` is our own copy."""
    folder = archive.with_name("unpacked")
    with zipfile.ZipFile(archive) as packed:
        packed.extractall(folder)
    with h5py.File(folder / stored.WEIGHTS, "r+") as file:
        stored.require_own_data(Path(stored.WEIGHTS), file)
        if not any("\\" in name or name == _OLD_LAYERS for name in file):
            return
        _nest(file)
        _rename_layers(file)
    Path(shutil.make_archive(str(folder), "zip", folder)).replace(archive)


def _nest(file: Any) -> None:
    """On Windows, Keras joined the names of the groups with backslashes."""
    for old in [name for name in file if "\\" in name]:
        group = file.require_group(old.replace("\\", "/"))
        for name in list(file[old]):
            file.move(f"{old}/{name}", f"{group.name}/{name}")
        del file[old]


def _rename_layers(group: Any) -> None:
    """Keras 2.13 also counted each layer with weights twice, as in dense, dense_2 and dense_4."""
    for child in list(group.values()):
        if isinstance(child, h5py.Group):
            _rename_layers(child)
    if _OLD_LAYERS not in group:
        return
    numbers = defaultdict(list)
    for name in group[_OLD_LAYERS]:
        numbered = re.fullmatch(r"(.+)_(\d+)", name)
        kind, number = (numbered[1], int(numbered[2])) if numbered else (name, 0)
        numbers[kind].append((number, name))
    layers = group.require_group("layers")
    for kind, found in numbers.items():
        for place, (_, name) in enumerate(sorted(found)):
            new = f"{kind}_{place}" if place else kind
            group.move(f"{_OLD_LAYERS}/{name}", f"{layers.name}/{new}")
    del group[_OLD_LAYERS]
