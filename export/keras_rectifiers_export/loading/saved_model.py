"""Loading a SavedModel. It is a program, so its ops are screened before any of them runs."""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from ..errors import UsageError, gist

Node = Any  # A NodeDef.

# TensorFlow marks an op with effects as stateful. These keep their effects inside the model.
_HARMLESS_STATE = re.compile(
    r"(Assign|Resource(Scatter|Gather|StridedSlice|Apply|SparseApply)|TensorArray|Stack|LookupTable"
    r"|(Anonymous)?(Mutable)?(Dense)?HashTable|InitializeTable|Random|Rng|Stateful|Variable"
    r"|CudnnRNN|Temporary)\w*|Assert|Case|If|While|Multinomial|TruncatedNormal|ReadVariableOp"
    r"|VarHandleOp|VarIsInitializedOp|IsVariableInitialized|DisableCopyOnRead|RestoreV2|Print(V2)?"
    r"|SampleDistortedBoundingBox(V2)?|DestroyResourceOp"
)
# And these reach outside it without being marked.
_UNMARKED = re.compile(r"File|PyFunc|ImmutableConst|Abort|Debug(?!Gradient)|Rpc|Reader|Dataset")
_INITIALIZERS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


def is_one(path: Path) -> bool:
    return (path / "saved_model.pb").is_file()


def serving_signature(loaded: Any) -> Any:
    signatures = loaded.signatures
    return signatures.get("serving_default") or next(iter(signatures.values()), None)


def require_plain_path(path: Path) -> None:
    if found := re.search(r"[*?\[]", str(path)):
        raise UsageError(
            f"TensorFlow reads the {found[0]!r} in {path} as a pattern, and so can't load a "
            "SavedModel from there. Choose a path without [, * and ?."
        )


def load(path: Path) -> Any:
    require_plain_path(path)
    try:
        graphs = read(path).meta_graphs
    except (OSError, DecodeError) as error:
        raise UsageError(f"Can't read {path}: its saved_model.pb is damaged ({error}).") from error
    for graph in graphs:
        if problem := next(_reach_of(graph), None):
            raise UsageError(
                f"The SavedModel {path} wasn't loaded, since {problem}. A model that only "
                "computes has no need of that."
            )
    serving = [tags for g in graphs if (tags := set(g.meta_info_def.tags)) == {"serve"}]
    try:
        return tf.saved_model.load(str(path), serving[0] if serving else None)
    except Exception as error:
        raise UsageError(f"Can't read {path} as a SavedModel: {gist(error)}") from error


def read(path: Path) -> Any:
    return saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes())


@functools.cache
def only_computes(op_type: str) -> bool:
    if _HARMLESS_STATE.fullmatch(op_type):
        return True
    try:
        return not tf.Graph().op_def_for_type(op_type).is_stateful and not _UNMARKED.search(op_type)
    except (ValueError, tf.errors.NotFoundError):  # It is from an add-on that isn't imported.
        return False


def _reach_of(graph: Any) -> Iterator[str]:
    """Whatever the model would do besides computing."""
    for asset in graph.asset_file_def:
        for name in (PurePosixPath(asset.filename), PureWindowsPath(asset.filename)):
            if name.anchor or ".." in name.parts:
                yield f"it reads the file {asset.filename!r} from outside its folder"
    for node in _running_nodes(graph):
        if not only_computes(node.op):
            yield f"its op {node.op} can touch files, call out of TensorFlow, or is unknown here"
        elif "output_stream" in node.attr and node.attr["output_stream"].s.startswith(b"file:"):
            yield f"its op {node.op} writes to a file"


def _running_nodes(graph: Any) -> Iterator[Node]:
    """All that loading or calling the model can run. Its own way of saving itself isn't."""
    nodes = {node.name: node for node in graph.graph_def.node}
    functions = {f.signature.name: f for f in graph.graph_def.library.function}
    tensors = [y.name for s in graph.signature_def.values() for y in s.outputs.values()]
    tensors += [graph.saver_def.restore_op_name]
    tensors += [name for key in _INITIALIZERS for name in graph.collection_def[key].node_list.value]
    tensors += [name for name, node in nodes.items() if node.op.startswith("Assign")]
    waiting = [nodes[name] for name in map(_node_name, tensors) if name in nodes]
    called = list(graph.object_graph_def.concrete_functions)
    seen_nodes, seen_functions = {node.name for node in waiting}, set[str]()
    while waiting or called:
        if called:
            name = called.pop()
            body = functions[name].node_def if name in functions.keys() - seen_functions else ()
            seen_functions.add(name)
        else:
            body = [waiting.pop()]
            before = {name for name in map(_node_name, body[0].input) if name in nodes} - seen_nodes
            seen_nodes |= before
            waiting += map(nodes.__getitem__, before)
        for node in body:
            called += _functions_in(node.attr.values())
            if node.op in functions:
                called.append(node.op)
            else:
                yield node


def _node_name(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def _functions_in(attributes: Iterable[Any]) -> Iterator[str]:
    for attribute in attributes:
        for function in (attribute.func, *attribute.list.func):
            yield from filter(None, [function.name])
            yield from _functions_in(function.attr.values())
