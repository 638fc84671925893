"""Saving an ONNX model, with its weights beside it if protobuf can't hold them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..options import version
from . import seal
from .ownership import PRODUCER
from .staging import data_name

LARGEST_INLINE = 2**31 - 2**26  # Protobuf's limit, less room for the graph.
_SMALLEST_EXTERNAL = 1024  # Shape inference has to be able to read the small constants.
_PAGE = 2**16  # A runtime can map weights that start on a page into memory.


def save(model: ir.Model, path: Path, metadata: Mapping[str, str]) -> None:
    model.producer_name, model.producer_version = PRODUCER, version()
    model.metadata_props.update(metadata)
    model.metadata_props.pop(seal.KEY, None)  # That of the file which it was read from.
    weights = {v: v.const_value for v in model.graph.initializers.values() if v.const_value}
    if sum(tensor.nbytes for tensor in weights.values()) > LARGEST_INLINE:
        numeric = {v: t for v, t in weights.items() if t.dtype != ir.DataType.STRING}
        _move_out({v: t for v, t in numeric.items() if t.nbytes >= _SMALLEST_EXTERNAL}, path.parent)
    ir.save(model, path, format="protobuf")
    seal.add_to(path)


def _move_out(weights: Mapping[ir.Value, ir.TensorProtocol], folder: Path) -> None:
    digest, offsets, draft = hashlib.sha256(), [], folder / "weights"
    with draft.open("wb") as file:
        for tensor in weights.values():
            file.write(bytes(-file.tell() % (_PAGE if tensor.nbytes >= 16 * _PAGE else 64)))
            offsets.append(file.tell())
            data = np.ascontiguousarray(tensor.numpy()).reshape(-1).view("uint8").data
            digest.update(f"{file.tell()}:".encode())
            digest.update(data)
            file.write(data)
    name = data_name(digest.hexdigest())
    draft.replace(folder / name)
    for (value, tensor), offset in zip(weights.items(), offsets, strict=True):
        value.const_value = ir.ExternalTensor(
            name,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=str(value.name),
            base_dir=folder,
        )
