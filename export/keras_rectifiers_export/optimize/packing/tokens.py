"""The steps with which a file works out, as it runs, which positions of a sequence to compute."""

import functools

import numpy as np
import onnx_ir as ir

from ...graph import shapes
from ...graph.builder import Builder
from ...graph.nan import may_hold_nan
from ...graph.values import dims, made_by, operands, rank
from .masks import Attention
from .proof import Proof, Sequence, queries_of

Value = ir.Value


class Tokens:
    """A trimmed tensor has only the columns that some row keeps.

    A packed one has a batch of 1, and the kept positions of all rows one after another.

    Attributes:
        kept: A flag by row and position.
    """

    def __init__(self, op: Builder, sequence: Sequence, proof: Proof) -> None:
        self._op = op
        self._doubtful = list(dict.fromkeys(x for x, *_ in sequence.entries if may_hold_nan(x)))
        self.kept = self._kept(sequence, proof)
        self._flags = op.cast(self.kept, "int32")
        self._columns = op.Squeeze(op.NonZero(op.reduce("Max", self._flags, [0])), [0])
        self._trimmed = op.Gather(self._flags, self._columns, axis=1)

    def _kept(self, sequence: Sequence, proof: Proof) -> Value:
        """The needed positions, and all of a row whose other ones can't be left out."""
        op = self._op
        by_mask = {(a.keep, queries_of(a, proof) is sequence): a for a in sequence.attentions}
        split = {key: _keys_and_askers(op, attention) for key, attention in by_mask.items()}
        parts = [keys for keys, _ in split.values()]
        for mask in dict.fromkeys(sequence.masks):
            shown = op.cast(op.cast(mask, "bool"), "int32")
            parts.append(op.Squeeze(shown, list(range(2, len(dims(mask))))))
        needed = functools.reduce(op.Max, parts)
        for x, axis, has_batch in filter(sequence.may_outgrow_masks, sequence.entries):
            needed = op.Expand(
                needed, op.vector(op.size(x, 0) if has_batch else 1, op.size(x, axis))
            )
        for end in set(sequence.ends):
            length = op.size(needed, 1)
            is_end = op.Equal(op.count(length), op.Sub(length, 1) if end else 0)
            needed = op.Max(needed, op.cast(is_end, "int32"))
        # A row with nothing to keep would have no token to stand in at its other positions.
        conditions = [op.reduce("Max", needed, [1], keep=True)]
        for (_, is_self_attention), (_, has_a_key) in split.items():
            # A query that has no key attends to every position.
            if is_self_attention and dims(has_a_key)[1] != 1:
                has_a_key = op.cast(op.GreaterOrEqual(has_a_key, needed), "int32")
            conditions.append(_over(op, "Min", has_a_key, [1], keep=True))
        for x in self._doubtful:  # A NaN in the padding reaches the real tokens.
            total = op.reduce("Sum", op.Mul(x, 0), range(1, len(dims(x))))
            conditions.append(op.cast(op.Unsqueeze(op.Equal(total, 0), [1]), "int32"))
        return op.GreaterOrEqual(needed, functools.reduce(op.Min, conditions))

    def trim(self, x: Value, axis: int) -> Value:
        op, columns = self._op, self._columns
        if dims(x)[axis] == dims(self.kept)[1]:
            return op.Gather(x, columns, axis=axis)
        y = op.Gather(x, op.Min(columns, op.Sub(op.size(x, axis), 1)), axis=axis)
        shapes.refine(y, [dims(columns)[0] if a == axis else None for a in range(len(dims(x)))])
        return y

    @functools.cached_property
    def _coordinates(self) -> Value:
        return self._op.Unsqueeze(self._op.transpose(self._op.NonZero(self._trimmed), [1, 0]), [0])

    def pack(self, x: Value) -> Value:
        """A trimmed tensor, or one that broadcasts against it."""
        op, places = self._op, self._coordinates
        if dims(x)[:2] != dims(self._trimmed):
            places = op.Min(places, op.Sub(op.Shape(x, end=2), 1))
        y = op.GatherND(x, places)
        shapes.refine(y, [1, dims(self._coordinates)[1], *dims(x)[2:]])
        return y

    @functools.cached_property
    def _trimmed_places(self) -> Value:
        return self._places(self._trimmed)

    @functools.cached_property
    def _whole_places(self) -> Value:
        return self._places(self._flags)

    def _places(self, flags: Value) -> Value:
        """Each position's token. One that isn't kept gets a neighbour, which the masks hide."""
        op = self._op
        before = op.reshape(op.CumSum(op.reshape(flags, -1), 0, exclusive=1), op.Shape(flags))
        places = op.Add(before, op.Sub(flags, 1))
        if self._doubtful:  # Not one of another row, whose NaN no mask would hide.
            places = op.Max(places, op.cut(before, 1, 0, 1))
        shapes.refine(places, dims(flags))
        return places

    def spread(self, packed: Value, is_trimmed: bool) -> Value:
        places = self._trimmed_places if is_trimmed else self._whole_places
        return self._op.Gather(self._op.Squeeze(packed, [0]), places)

    def spread_by_head(self, packed: Value, heads: int) -> Value:
        """A trimmed tensor with its heads before its positions, in one copy and not two."""
        op = self._op
        starts = op.Mul(op.Unsqueeze(self._trimmed_places, [1]), heads)
        places = op.Add(starts, np.arange(heads, dtype="int32")[:, None])
        return op.Gather(op.Reshape(packed, [-1, dims(packed)[3]]), places)


def _keys_and_askers(op: Builder, attention: Attention) -> tuple[Value, Value]:
    """By row: the keys that any query sees, and the queries that see a key in every head."""
    count = len(dims(attention.softmax.outputs[0]))
    missing = list(range(count - len(dims(attention.keep))))
    keep = op.Unsqueeze(attention.keep, missing) if missing else attention.keep
    factors = _factors(op, keep)
    pairs = functools.reduce(op.And, [x for x in factors if dims(x)[-1] != 1])
    keys = _over(op, "Max", pairs, list(range(1, count - 1)))
    if all(n == 1 for n in dims(pairs)[1:-1]):
        has_a_key = op.reduce("Max", keys, [1], keep=True)
    else:
        has_a_key = _over(
            op, "Min", _over(op, "Max", pairs, [count - 1]), list(range(1, count - 2))
        )
    for x in factors:
        if dims(x)[-1] == 1:
            has_a_key = op.Min(has_a_key, _over(op, "Min", x, [*range(1, count - 2), count - 1]))
    return keys, has_a_key


def _factors(op: Builder, mask: Value) -> list[Value]:
    """Masks whose And is this one. A query's and a key's are far smaller than their product."""
    node = made_by(mask, "And", "Unsqueeze")
    if node and node.op_type == "Unsqueeze":
        inner = _factors(op, operands(node)[0])
        return [op.Unsqueeze(x, node.inputs[1]) for x in inner] if len(inner) > 1 else [mask]
    if node and all(rank(x) == rank(mask) for x in node.inputs):
        return [factor for x in operands(node) for factor in _factors(op, x)]
    return [mask]


def _over(op: Builder, kind: str, flags: Value, axes: list[int], keep: bool = False) -> Value:
    """A reduction of flags to int32 ones, which is no work along an axis of size 1."""
    if any(dims(flags)[axis] != 1 for axis in axes):
        return op.reduce(kind, op.cast(flags, "int32"), axes, keep)
    return op.cast(op.Squeeze(flags, axes) if axes and not keep else flags, "int32")
