"""What a model does with each input's values, which says what is worth feeding it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from ..capture.constants import Constants, table_of
from ..capture.record import MOVES, Graph, Tensor, TfOp

_COMPARISONS = {"Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"}
_LIMITS = {"ClipByValue", "Maximum", "Minimum", "LowerBound", "UpperBound"}
_WRAPS = {"FloorDiv", "FloorMod", "Mod", "TruncateMod"}
_GUARDS = {"Bucketize", "IsFinite", "IsNan"}
_SHAPE_ONLY = {"Shape", "Size", "Rank", "ZerosLike", "OnesLike"}


@dataclass
class Domain:
    """One input's uses.

    Attributes:
        rows: The sizes of the tables and one-hot encodings that the input indexes.
        constants: The numbers that it is compared with, or wrapped by.
        keys: The vocabularies that it is looked up in.
        is_split: Whether it is text that the model splits into tokens.
        is_guarded: Whether it is tested in a way that can keep a NaN out.
        takes_negatives, takes_too_large: False if a table rejects such an index.
        centre, spread: What the model standardizes each column by, if it does.
    """

    rows: set[int] = field(default_factory=set)
    constants: set[float] = field(default_factory=set)
    keys: list[np.ndarray] = field(default_factory=list)
    is_split: bool = False
    is_guarded: bool = False
    takes_negatives: bool = True
    takes_too_large: bool = True
    centre: np.ndarray | None = None
    spread: np.ndarray | None = None


def domains(graph: Graph) -> list[Domain]:
    readers: dict[Tensor, list[TfOp]] = defaultdict(list)
    known: dict[Tensor, Any] = {}
    for op in graph.all_ops():
        for x in dict.fromkeys(op.inputs):
            readers[x].append(op)
        if op.type in ("Cast", "Identity", "Reshape") and _value(op.inputs[0], known) is not None:
            known[op.outputs[0]] = _value(op.inputs[0], known)
    found, constants = [], Constants(graph.ops)
    for x in graph.inputs:
        found.append(domain := _follow(x, readers, known))
        if standard := _standardization(x, readers, constants):
            domain.centre, domain.spread = standard
    return found


def _standardization(
    x: Tensor, readers: dict[Tensor, list[TfOp]], constants: Constants
) -> tuple[np.ndarray, np.ndarray] | None:
    """The two vectors, if the model begins with `(x - centre) / spread`, as Normalization does."""
    vectors: list[np.ndarray] = []
    while len(vectors) < 2 and len(steps := [o for o in readers[x] if o.type != "Shape"]) == 1:
        (op,) = steps
        if op.type not in ("Cast", "Identity"):
            is_next = op.type == ("RealDiv" if vectors else "Sub") and op.inputs[0] is x
            value = constants.value_of(op.inputs[1]) if is_next else None
            if value is None or not x.shape or len(x.shape) < 2:
                return None
            vector = np.atleast_1d(np.asarray(value, float))
            if vector.size != vector.shape[-1] or vector.size not in (1, x.shape[-1]):
                return None
            vectors.append(vector.ravel())
        x = op.outputs[0]
    is_whole = len(vectors) == 2 and all(np.isfinite(vector).all() for vector in vectors)
    return (vectors[0], vectors[1]) if is_whole else None


def _value(x: Tensor, known: dict[Tensor, Any]) -> Any:
    return known.get(x) if x.value is None else x.value


def _follow(start: Tensor, readers: dict[Tensor, list[TfOp]], known: dict[Tensor, Any]) -> Domain:
    """Walk forwards for as long as the values are the input's, at most scaled and shifted."""
    domain, seen = Domain(), {start}
    queue = [(start, 1.0, 0.0)]
    for x, scale, shift in queue:
        for op in readers[x]:
            others = [_value(y, known) for y in op.inputs if y is not x]
            numbers = [np.ravel(v) for v in others if v is not None and _is_number(v)]
            onward = (scale, shift) if op.type in MOVES else None
            domain.is_guarded |= op.type in _COMPARISONS | _GUARDS
            if op.type in _COMPARISONS | _LIMITS | _WRAPS or op.type == "Bucketize":
                for values in [op.attrs["boundaries"]] if op.type == "Bucketize" else numbers:
                    domain.constants |= {(float(c) - shift) / scale for c in values[:256]}
                onward = (scale, shift) if op.type in _LIMITS else None
            elif op.type == "GatherV2" and x is op.inputs[1]:
                domain.rows |= _rows(op, known, shift) if scale == 1 else set()
                domain.takes_too_large, onward = False, None
            elif op.type in ("OneHot", "DenseBincount") and x is op.inputs[0]:
                depth = (
                    op.outputs[0].shape[op.attrs.get("axis", -1)] if op.outputs[0].shape else None
                )
                domain.rows |= {depth} if depth else set()
                domain.takes_negatives &= op.type == "OneHot"
            elif op.type == "LookupTableFindV2" and op.inputs[0].value is not None:
                domain.keys.append(table_of(op)[0])
            elif op.type in ("AddV2", "Sub", "Mul", "RealDiv") and x is op.inputs[0] and numbers:
                onward = _after(op.type, numbers[0], scale, shift)
            elif start.dtype == tf.string and op.type not in _SHAPE_ONLY:
                # Text is taken apart into numbers on its way to a table of characters.
                domain.is_split |= op.type.startswith(("StringSplit", "Unicode"))
                is_text = x.dtype == tf.string or op.type == "UnicodeEncode"
                onward = (scale, shift) if is_text else None
            for y in op.outputs:
                if onward and y not in seen:
                    seen.add(y)
                    queue.append((y, *onward))
    return domain


def _is_number(value: Any) -> bool:
    return value.dtype.is_floating or value.dtype.is_integer


def _rows(op: TfOp, known: dict[Tensor, Any], shift: float) -> set[int]:
    axis = _value(op.inputs[2], known)
    size = None if axis is None or not op.inputs[0].shape else op.inputs[0].shape[int(axis)]
    return {int(size - shift)} if size and size > shift else set()


def _after(op_type: str, c: np.ndarray, scale: float, shift: float) -> tuple[float, float] | None:
    if c.size != 1 or not np.isfinite(c[0]) or (not c[0] and op_type in ("Mul", "RealDiv")):
        return None
    number = float(c[0])
    if op_type in ("AddV2", "Sub"):
        return scale, shift + (number if op_type == "AddV2" else -number)
    factor = number if op_type == "Mul" else 1 / number
    return scale * factor, shift * factor
