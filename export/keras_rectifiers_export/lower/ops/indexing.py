"""Ops that read, write or count by index."""

from typing import Any

import onnx_ir as ir
import tensorflow as tf

from ...capture.record import Op
from ...graph import shapes
from ...graph.builder import Builder
from ...graph.values import dims, ints, match, numpy_type, scalar
from ..table import handles

Value = ir.Value


@handles("GatherV2")
def _gather(op: Builder, node: Op, x: Value, indices: Value, axis: Value) -> Value:
    return _take(op, x, indices, ints(axis)[0] % len(dims(x)), node.attrs["batch_dims"])


@handles("ResourceGather")
def _gather_from_variable(op: Builder, node: Op, handle: Any, indices: Value) -> Value:
    table = tf.raw_ops.ReadVariableOp(resource=handle, dtype=node.attrs["dtype"])
    batch = node.attrs["batch_dims"]
    return _take(op, op.value(table.numpy()), indices, batch, batch)


def _take(op: Builder, x: Value, indices: Value, axis: int, batch: int) -> Value:
    found: dict[str, Value] = {}
    # Keras adds the size to a negative index, as ONNX does anyway.
    wraps = match(indices, ("Where", ("Less", "i", 0), ("Add", "i", "n"), "i"), found)
    if wraps and shapes.contents(found["n"]) == (dims(x)[axis],):
        indices = found["i"]
    if indices.dtype != ir.DataType.INT32 or batch:
        indices = op.cast(indices, "int64")
    if not batch:
        return op.Gather(x, indices, axis=axis)
    batch %= len(dims(indices)) + (batch > 0)
    y = op.GatherND(op.move_axis(x, axis, batch), op.Unsqueeze(indices, [-1]), batch_dims=batch)
    picked = range(batch, len(dims(indices)))
    passed = range(picked.stop, picked.stop + axis - batch)
    return op.transpose(y, [*range(batch), *passed, *picked, *range(passed.stop, len(dims(y)))])


@handles("GatherNd")
def _gather_nd(op: Builder, node: Op, x: Value, indices: Value) -> Value:
    return op.GatherND(x, op.cast(indices, "int64"))


@handles("TensorScatterUpdate TensorScatterAdd TensorScatterSub", widen=True)
def _scatter_into(op: Builder, node: Op, x: Value, indices: Value, updates: Value) -> Value:
    updates = op.Neg(updates) if node.type == "TensorScatterSub" else updates
    reduction = "none" if node.type == "TensorScatterUpdate" else "add"
    return op.ScatterND(x, op.cast(indices, "int64"), updates, reduction=reduction)


@handles("ScatterNd")
def _scatter(op: Builder, node: Op, indices: Value, updates: Value, shape: Value) -> Value:
    return _scatter_into(op, node, op.fill(0, numpy_type(updates), shape), indices, updates)


@handles("XlaDynamicUpdateSlice")
def _update_slice(op: Builder, node: Op, x: Value, update: Value, start: Value) -> Value:
    """XLA moves a block that would stick out back inside."""
    room = op.Sub(op.Shape(x), op.Shape(update))
    start, count, grids = op.Min(op.Max(op.vector(start), 0), room), len(dims(x)), []
    for axis, size in enumerate(op.sizes(update)):
        line = op.Add(op.count(size), op.Gather(start, axis))
        line = op.Unsqueeze(line, [a for a in range(count + 1) if a != axis])
        grids.append(op.Expand(line, op.vector(op.Shape(update), 1)))
    return op.ScatterND(x, op.Concat(*grids, axis=-1), update)


@handles("OneHot")
def _one_hot(op: Builder, node: Op, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    """An index out of range gives no hot element, where ONNX's op would wrap a negative one."""
    count = len(dims(indices)) + 1
    axis = node.attrs["axis"] % count
    classes = op.reshape(op.count(depth), depth, *[1] * (count - 1 - axis))
    hot = op.Equal(op.Unsqueeze(op.cast(indices, "int64"), [axis]), classes)
    return op.cast(hot, on.dtype) if (scalar(on), scalar(off)) == (1, 0) else op.where(hot, on, off)


@handles("DenseBincount Bincount")
def _bincount(op: Builder, node: Op, x: Value, size: Value, weights: Value) -> Value:
    x, size = op.cast(x, "int64"), op.cast(size, "int64")
    binary = node.attrs.get("binary_output", False)
    if dims(weights) == (0,) or binary:
        weights = op.fill(1, numpy_type(weights), op.Shape(x))
    if node.type == "Bincount":
        x, weights = op.reshape(x, -1), op.reshape(weights, -1)
    # One more bin takes what is out of range.
    places = op.Where(op.Or(op.Less(x, 0), op.Greater(x, size)), size, x)
    bins = op.fill(0, numpy_type(weights), op.Shape(x, end=-1), op.Add(size, 1))
    counts = op.ScatterElements(
        bins, places, weights, axis=-1, reduction="none" if binary else "add"
    )
    return op.cut(counts, -1, 0, size)


@handles("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")
def _segments(op: Builder, node: Op, x: Value, ids: Value, count: Value) -> Value:
    kind, dtype = node.type.removeprefix("UnsortedSegment"), node.attrs["T"]
    op.require_opset(18 if kind in ("Max", "Min") else 17)
    reduction, empty = {
        "Sum": ("add", 0),
        "Prod": ("mul", 1),
        "Max": ("max", dtype.min),
        "Min": ("min", dtype.max),
    }[kind]
    ids, count = op.cast(ids, "int64"), op.cast(count, "int64")
    places = op.Unsqueeze(op.Where(op.Less(ids, 0), count, ids), [-1])  # Negative ids are dropped.
    item = op.Shape(x, start=len(dims(ids)))
    start = op.fill(empty, numpy_type(x), op.Add(count, 1), item)
    return op.cut(op.ScatterND(start, places, x, reduction=reduction), 0, 0, count)


@handles("Where")
def _nonzero(op: Builder, node: Op, x: Value) -> Value:
    return op.transpose(op.NonZero(op.cast(x, "bool")), [1, 0])


@handles("LowerBound UpperBound", widen=True)
def _search_sorted(op: Builder, node: Op, ordered: Value, x: Value) -> Value:
    ordered, x = op.Unsqueeze(ordered, [1]), op.Unsqueeze(x, [2])
    before = op.Less(ordered, x) if node.type == "LowerBound" else op.Not(op.Less(x, ordered))
    counts = op.reduce("Sum", op.cast(before, "int32"), [2])
    return op.cast(counts, node.attrs["out_type"].as_numpy_dtype)
