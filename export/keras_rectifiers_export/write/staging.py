"""Writing beside the target, and putting the result in its place in one step.

An ONNX file's external weights have their digest in their name. They move in first, under a name
that the old file doesn't use, so whichever file is at the path has its own weights beside it.
"""

import contextlib
import ctypes
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..errors import UsageError
from . import ownership

_PREFIX = ".keras-rectifiers-"
_STAGE = re.compile(rf"{re.escape(_PREFIX)}\w{{8}}")
_DATA = re.compile(r"weights-[0-9a-f]{16}\.data")
_YOUNG_SECONDS = 60  # A stage this new may be about to take its lock.


def data_name(digest: str) -> str:
    return f"weights-{digest[:16]}.data"


@contextlib.contextmanager
def staged(target: str | os.PathLike[str], *, folder: bool) -> Iterator[Path]:
    """Yield a path to write to, and move it to `target` if the block succeeds.

    Its folder is the block's own, and external weights written there move with it.
    """
    named, path = Path(target), Path(target).resolve()
    require = ownership.require_replaceable_folder if folder else ownership.require_replaceable_file
    try:
        _clear_abandoned(path.parent)
        require(named)
        stage = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=path.parent))
        try:
            with filelock.FileLock(stage / "lock"):
                _note(stage, path, [])
                try:
                    yield stage / "new"
                    require(named)  # An export can take minutes.
                    _commit(stage, path)
                finally:
                    _settle(stage)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"Can't write {target}: {error.strerror or error}. "
            "Choose a path in a folder that exists, that you can write to and that has room."
        ) from error


def _note(stage: Path, path: Path, data: list[str]) -> None:
    """What whoever clears this stage needs to know, should we be killed."""
    (stage / "draft").write_text(json.dumps({"target": path.name, "data": data}))
    (stage / "draft").replace(stage / "note")


def _commit(stage: Path, path: Path) -> None:
    new = stage / "new"
    if path.exists():
        shutil.copymode(path, new)
    if new.is_dir():
        if not path.exists():
            new.rename(path)
        elif not _exchange(new, path):
            path.rename(stage / "old")
            new.rename(path)
        return
    incoming = _data_of(new)
    _note(stage, path, incoming + _data_of(path))
    for name in incoming:
        shutil.copymode(new, stage / name)
        (stage / name).replace(path.parent / name)
    new.replace(path)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step. False on Windows, and on file systems that can't."""
    names = os.fsencode(a), os.fsencode(b)
    if sys.platform not in ("linux", "darwin"):
        return False
    libc, here, swap = ctypes.CDLL(None, use_errno=True), -100, 2
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(here, names[0], here, names[1], swap)
    else:
        failed = not hasattr(libc, "renamex_np") or libc.renamex_np(*names, swap)
    return not failed


def _data_of(path: Path) -> list[str]:
    """The external weights that one of our files refers to. Such a file is small."""
    if not path.is_file() or path.stat().st_size > 2**28 or not ownership.is_our_file(path):
        return []
    found = re.findall(b"location\x12.(" + _DATA.pattern.encode() + b")", path.read_bytes())
    return sorted({name.decode() for name in found})


def _settle(stage: Path) -> None:
    """Put back a folder that was moved aside, and delete the weights that no file refers to."""
    note, folder = json.loads((stage / "note").read_text()), stage.parent
    path = folder / Path(note["target"]).name
    if (stage / "old").exists() and not path.exists():
        (stage / "old").rename(path)
    if unsure := set(filter(_DATA.fullmatch, note["data"])):
        # A copy of the old file, under any name, still needs its weights.
        for name in unsure - {name for file in folder.iterdir() for name in _data_of(file)}:
            (folder / name).unlink(missing_ok=True)


def _clear_abandoned(folder: Path) -> None:
    for stage in folder.glob(f"{_PREFIX}*"):
        # Another export may be using it, or clearing it too.
        with contextlib.suppress(OSError, ValueError, KeyError):
            if not _STAGE.fullmatch(stage.name) or stage.is_symlink():
                continue
            if (stage / "note").exists():
                with filelock.FileLock(stage / "lock", timeout=0):
                    _settle(stage)
                shutil.rmtree(stage)
            elif time.time() - stage.stat().st_mtime > _YOUNG_SECONDS:
                shutil.rmtree(stage)
