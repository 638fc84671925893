"""Opening an exported file and running it, as a server would."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from google.protobuf.message import DecodeError

from ..errors import UsageError, gist
from ..report import TensorInfo

_COARSEST_FIRST = ("bfloat16", "float16", "float32", "float64")


class Unloadable(Exception):
    """The file is of the right kind, and its runtime refuses it."""


class OnnxFile:
    format = "ONNX"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inspect()
        try:
            onnx.checker.check_model(path)
            self._session = session_for(str(path))
        except Exception as error:
            raise Unloadable(self._explain(error)) from error
        self.inputs = [_onnx_tensor(x) for x in self._session.get_inputs()]
        self.outputs = [_onnx_tensor(y) for y in self._session.get_outputs()]

    def _inspect(self) -> None:
        try:
            model = onnx.load(self.path, format="protobuf", load_external_data=False)
        except (OSError, DecodeError) as error:
            raise _not_an_export(self.path, gist(error)) from error
        if not model.HasField("graph"):
            raise _not_an_export(self.path, "it holds no graph")
        self.opset: int | None = max(
            (x.version for x in model.opset_import if not x.domain), default=0
        )
        types = {
            onnx.helper.tensor_dtype_to_np_dtype(t).name for t in _onnx_types(model.graph) if t
        }
        self.dtype = _coarsest(types)
        makers = {name: node for node in model.graph.node for name in node.output}
        self.sigmoid_outputs = {y.name for y in model.graph.output if _is_sigmoid(y.name, makers)}

    def _explain(self, error: Exception) -> str:
        missing = re.search(r"implementation for (\w+)\(\d+\) node with name '(.*)'", str(error))
        if missing is None:
            return f"The file doesn't load in onnxruntime: {gist(error)}"
        layer = missing[2].rpartition("/")[0]
        place = f" (in the layer {layer!r})" if layer else ""
        way_out = ' Export with dtype="float32".' if self.dtype != "float32" else ""
        return f"onnxruntime can't run {missing[1]} on this type of tensor{place}.{way_out}"

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        return self._session.run(None, inputs)


class SavedModel:
    format = "SavedModel"
    opset: int | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sigmoid_outputs: set[str] = set()
        try:
            self._loaded = tf.saved_model.load(str(path))  # It owns the signature's variables.
        except Exception as error:
            raise _not_an_export(path, gist(error)) from error
        signatures = self._loaded.signatures
        if not signatures:
            raise Unloadable("The SavedModel has no serving signature.")
        self._function = signatures.get("serving_default") or next(iter(signatures.values()))
        specs, results = (
            self._function.structured_input_signature[1],
            self._function.structured_outputs,
        )
        self.inputs = [_tf_tensor(name, specs[name]) for name in sorted(specs, key=_natural)]
        self.outputs = [_tf_tensor(name, results[name]) for name in sorted(results, key=_natural)]
        graph = self._function.graph.as_graph_def()
        nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
        types = {a.type for node in nodes for a in node.attr.values() if a.type}
        self.dtype = _coarsest({tf.as_dtype(number).name for number in types})

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        results = self._function(**{name: tf.constant(x) for name, x in inputs.items()})
        return [np.asarray(results[spec.name]) for spec in self.outputs]


File = OnnxFile | SavedModel


def open_file(path: Path) -> File:
    return SavedModel(path) if path.is_dir() else OnnxFile(path)


def session_for(model: str | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors reach us as exceptions.
    # Idle threads would spin, and take the processor from Keras's half of the check.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _not_an_export(path: Path, why: str) -> UsageError:
    return UsageError(
        f"Can't read {path} as an ONNX file or a SavedModel folder: {why}. "
        "Check the path, and that the file was copied whole."
    )


def _coarsest(dtypes: set[str]) -> str:
    return next((dtype for dtype in _COARSEST_FIRST if dtype in dtypes), "float32")


def _onnx_types(graph: onnx.GraphProto) -> Iterator[int]:
    yield from (tensor.data_type for tensor in graph.initializer)
    yield from (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    for node in graph.node:
        for attribute in node.attribute:
            yield attribute.i if attribute.name == "to" else attribute.t.data_type
            yield from _onnx_types(attribute.g) if attribute.HasField("g") else ()


def _is_sigmoid(name: str, makers: dict[str, onnx.NodeProto]) -> bool:
    moves = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
    for _ in makers:
        node = makers.get(name)
        if node is None or node.op_type not in moves:
            return node is not None and node.op_type == "Sigmoid"
        name = node.input[0]
    return False


def _onnx_tensor(value: Any) -> TensorInfo:
    dtype = value.type.removeprefix("tensor(").removesuffix(")")
    dtype = {"float": "float32", "double": "float64"}.get(dtype, dtype)
    return TensorInfo(value.name, tuple(value.shape), dtype)


def _tf_tensor(name: str, spec: Any) -> TensorInfo:
    return TensorInfo(name, tuple(spec.shape) if spec.shape.rank else (), spec.dtype.name)


def _natural(name: str) -> list[Any]:
    """Sorts output_2 before output_10."""
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
