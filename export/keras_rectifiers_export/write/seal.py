"""The digest by which a later export can tell that a result is still as we wrote it."""

import hashlib
from pathlib import Path

import onnx

KEY = "keras_rectifiers.sha256"
IN_FOLDER = "assets.extra/keras_rectifiers.sha256"  # TensorFlow leaves this folder to others.


def _entry(digest: str) -> bytes:
    """Appended to a serialized model, this is one more entry of its metadata."""
    entry = onnx.StringStringEntryProto(key=KEY, value=digest)
    return onnx.ModelProto(metadata_props=[entry]).SerializeToString()


def _digest(path: Path, size: int) -> str:
    """Of the file's first `size` bytes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(min(size - file.tell(), 2**24)):
            digest.update(chunk)
    return digest.hexdigest()


def _listing(folder: Path) -> str:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".DS_Store")
    names = sorted({path.relative_to(folder).as_posix() for path in files} - {IN_FOLDER})
    return "".join(f"{_digest(folder / n, (folder / n).stat().st_size)}  {n}\n" for n in names)


def add_to(path: Path) -> None:
    if path.is_dir():
        (path / IN_FOLDER).parent.mkdir(exist_ok=True)
        (path / IN_FOLDER).write_bytes(_listing(path).encode())
    else:
        entry = _entry(_digest(path, path.stat().st_size))
        with path.open("ab") as file:
            file.write(entry)


def is_intact(path: Path) -> bool:
    if path.is_dir():
        seal = path / IN_FOLDER
        return seal.is_file() and seal.read_bytes() == _listing(path).encode()
    size = max(path.stat().st_size - len(_entry("0" * 64)), 0)
    with path.open("rb") as file:
        file.seek(size)
        return file.read() == _entry(_digest(path, size))
