"""Refusing to replace anything that an earlier export didn't write."""

from pathlib import Path

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from ..errors import UsageError

PRODUCER = "keras-rectifiers"
# An ONNX file begins with its IR version and then its producer, as protobuf's fields 1 and 2.
_SIGNATURE = bytes([0x12, len(PRODUCER)]) + PRODUCER.encode()
_SOURCE_SUFFIXES = {".keras", ".h5", ".hdf5", ".npy", ".npz"}
_ROOT_OF_OURS = {"serve", "signatures", "tables", "weights"}
_SAVED_MODEL_FILES = {
    "fingerprint.pb",
    "saved_model.pb",
    "variables/variables.data-00000-of-00001",
    "variables/variables.index",
}


def is_our_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(2 + len(_SIGNATURE))
    return start[:1] == b"\x08" and start[2:] == _SIGNATURE


def require_replaceable_file(named: Path) -> None:
    if {named.suffix.lower(), named.resolve().suffix.lower()} & _SOURCE_SUFFIXES:
        raise UsageError(f"{named} is named like a model or a sample. Give it the suffix .onnx.")
    if named.exists() and not named.is_file():
        raise UsageError(f"{named} is a folder or a device. Give a file name such as model.onnx.")
    if named.exists() and named.stat().st_size and not is_our_file(named):
        raise UsageError(
            f"{named} exists and wasn't written by keras-rectifiers, so it is left alone. "
            "Delete it yourself, or choose another path."
        )


def require_replaceable_folder(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise UsageError(f"{path} is a file, and a SavedModel is a folder. Choose another path.")
    if not any(entry.name != ".DS_Store" for entry in path.iterdir()):
        return
    if not (path / "saved_model.pb").is_file():
        raise UsageError(f"{path} exists and isn't a SavedModel. Choose a new or empty folder.")
    graph = _meta_graph(path)
    roots = graph.object_graph_def.nodes[:1]
    if not roots or {child.local_name for child in roots[0].children} != _ROOT_OF_OURS:
        raise UsageError(
            f"The SavedModel in {path} wasn't written by keras-rectifiers, so it is left alone. "
            "Delete it yourself, or choose another folder."
        )
    ours = {*_SAVED_MODEL_FILES, "assets", "variables"}
    ours |= {f"assets/{asset.filename}" for asset in graph.asset_file_def}
    entries = {e.relative_to(path).as_posix() for e in path.rglob("*") if e.name != ".DS_Store"}
    if others := sorted(entries - ours):
        raise UsageError(
            f"Replacing the SavedModel in {path} would delete {', '.join(others)}. "
            "Move them away, or choose another folder."
        )


def _meta_graph(folder: Path) -> meta_graph_pb2.MetaGraphDef:
    try:
        return saved_model_pb2.SavedModel.FromString(
            (folder / "saved_model.pb").read_bytes()
        ).meta_graphs[0]
    except (DecodeError, IndexError):
        return meta_graph_pb2.MetaGraphDef()
