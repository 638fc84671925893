"""Writing a result so that nothing at its path is lost unless the whole export succeeds."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .errors import UsageError

_SAVED_MODEL_ENTRIES = {"saved_model.pb", "fingerprint.pb", "variables", "assets", ".DS_Store"}
_SOURCE_SUFFIXES = {".keras", ".h5", ".hdf5", ".npy", ".npz"}


@contextlib.contextmanager
def staged(target: str | os.PathLike[str], *, folder: bool) -> Iterator[Path]:
    """Yield a path beside `target` to write to, and move it into place if the block succeeds."""
    path = Path(target).resolve()
    refuse_if_precious = _check_folder if folder else _check_file
    try:
        refuse_if_precious(path)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            yield new
            refuse_if_precious(path)  # An export can take minutes.
            if path.exists():
                shutil.copymode(path, new)
            try:
                if folder and path.exists():
                    path.rename(old)  # A folder can't be replaced in one step.
                new.replace(path)
            finally:
                if old.exists() and not path.exists():
                    old.rename(path)
    except OSError as error:
        raise UsageError(
            f"Can't write {target}: {error.strerror or error}. "
            "Choose a path in a folder that exists and that you can write to."
        ) from error


def _check_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is a folder or a device. Give a file name such as model.onnx.")
    if path.suffix.lower() in _SOURCE_SUFFIXES:
        raise UsageError(f"{path} is named like a model or a sample. Give it the suffix .onnx.")


def _check_folder(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise UsageError(f"{path} is a file, and a SavedModel is a folder. Choose another path.")
    entries = {entry.name for entry in path.iterdir()}
    if entries and "saved_model.pb" not in entries:
        raise UsageError(f"{path} exists and isn't a SavedModel. Choose a new or empty folder.")
    if others := sorted(entries - _SAVED_MODEL_ENTRIES):
        raise UsageError(
            f"Replacing the SavedModel in {path} would delete {', '.join(others)}. "
            "Move them away, or choose another folder."
        )
