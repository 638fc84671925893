"""Cancelling the transposes that tf2onnx puts around every convolution and pooling.

Each transpose back to channels-last sinks through the ops that don't care about the order of
axes, until it meets the next transpose to channels-first.
"""

import math
from collections import Counter

import numpy as np
import onnx_ir as ir

from .graphs import (
    ELEMENTWISE,
    Builder,
    constant,
    live_nodes,
    made_by,
    only_reader,
    operands,
    prune,
    rank,
    replace,
)

_REDUCTIONS = {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"}
_ONE_AXIS = {"Concat", "LogSoftmax", "Softmax", "Split"}
_FIRST_INPUT = {"Pad", "Shape", "Slice", "Squeeze", "Unsqueeze", *_REDUCTIONS}


def cancel_transposes(model: ir.Model) -> Counter[str]:
    before = _count(model)
    for node in live_nodes(model):
        if node.op_type == "Transpose":
            _merge(node)
        elif node.op_type in ELEMENTWISE or node.op_type in _ONE_AXIS:
            _sink_through_all_inputs(node)
        elif (
            node.op_type in _FIRST_INPUT and (source := _channels_first(node.inputs[0])) is not None
        ):
            _sink_through_first_input(node, source)
    for node in live_nodes(model):
        if node.op_type == "Transpose":
            _absorb_into_dense(node)
    for node in live_nodes(model):
        if node.op_type == "Transpose":
            _reshape_if_nothing_moves(node)
    return +Counter({"transposes removed": before - _count(model)})


def _count(model: ir.Model) -> int:
    return sum(node.op_type == "Transpose" for node in model.graph.all_nodes())


def _to_last(size: int) -> list[int]:
    """The permutation to channels-last. Its entry for an axis is that axis, channels-first."""
    return [0, *range(2, size), 1]


def _perm(node: ir.Node) -> list[int]:
    return list(node.attributes.get_ints("perm") or [])


def _channels_first(value: ir.Value | None) -> ir.Value | None:
    """The tensor of which `value` is the channels-last transpose, if there is one."""
    node = made_by(value, "Transpose")
    if node is None or len(_perm(node)) < 3 or _perm(node) != _to_last(len(_perm(node))):
        return None
    return node.inputs[0]


def _size(value: ir.Value | None) -> int:
    """The rank of a transpose's output."""
    node = made_by(value, "Transpose")
    return len(_perm(node)) if node else 0


def _transposed(op: Builder, value: ir.Value, perm: list[int]) -> ir.Value:
    """`value` transposed, with no new node where a constant or an existing value serves."""
    if (array := constant(value)) is not None:
        if array.ndim:
            array = array.reshape((1,) * (len(perm) - array.ndim) + array.shape).transpose(perm)
            return op.value(array) or value
        return value
    if (node := made_by(value, "Transpose")) and _perm(node):
        value, perm = operands(node)[0], [_perm(node)[axis] for axis in perm]
    if perm == sorted(perm) or rank(value) == 0:
        return value
    for twin in value.consumers():
        if twin.meta.get("placed") and twin.graph is op.graph and _perm(twin) == perm:
            return twin.outputs[0]
    result = op.Transpose(value, perm=perm)
    result.type = value.type
    if value.shape is not None:
        result.shape = ir.Shape([value.shape[axis] for axis in perm])
    # Only a transpose that the sweep has passed is sure to come before a later reader.
    made = result.producer()
    assert made is not None
    made.meta["placed"] = True
    return result


def _merge(node: ir.Node) -> None:
    if _perm(node):
        replace(node.outputs[0], _transposed(Builder(node), operands(node)[0], _perm(node)))


def _sink_through_all_inputs(node: ir.Node) -> None:
    # Split's second input holds sizes, not data.
    data = list(enumerate(node.inputs[:1] if node.op_type == "Split" else node.inputs))
    size = max(_size(value) if _channels_first(value) else 0 for _, value in data)
    if not size:
        return
    for _, value in data:
        array = constant(value)
        fits = array.ndim <= size if array is not None else size in (rank(value), _size(value))
        if value is not None and not fits and rank(value) != 0:
            return
    op, to_first = Builder(node), [0, size - 1, *range(1, size - 1)]
    for index, value in data:
        if value is not None:
            _set_input(node, index, _transposed(op, value, to_first))
    if node.op_type in _ONE_AXIS:
        axis = node.attributes.get_int("axis", 0 if node.op_type == "Split" else -1)
        node.attributes.add(ir.AttrInt64("axis", _to_last(size)[axis or 0]))
    _transpose_outputs(node, size)


def _sink_through_first_input(node: ir.Node, source: ir.Value) -> None:
    size = _size(node.inputs[0])
    moved, op = _to_last(size), Builder(node)
    second = constant(node.inputs[1]) if len(node.inputs) > 1 else None
    axes = node.attributes.get_ints("axes") if second is None else second.tolist()
    spatial = set(range(1, size - 1))
    new_size = size
    if node.op_type == "Shape" and not node.attributes:
        replace(node.outputs[0], op.Gather(op.Shape(source), np.array(moved, "int64")))
        return
    if node.op_type == "Pad" and second is not None and len(node.inputs) < 4:
        _set_input(node, 1, op.value(second.reshape(2, size)[:, np.argsort(moved)].ravel()))
    elif node.op_type == "Slice" and len(node.inputs) > 3:
        if (sliced := constant(node.inputs[3])) is None:
            return
        _set_input(node, 3, op.value(np.array(moved, sliced.dtype)[sliced]))
    elif node.op_type == "Unsqueeze" and axes:
        new_size = size + len(axes)
        if not {axis % new_size for axis in axes} <= set(range(1, new_size - 1)):
            return
        _set_axes(node, [_to_last(new_size)[axis] for axis in axes])
    elif (node.op_type in _REDUCTIONS or node.op_type == "Squeeze") and axes:
        chosen = {axis % size for axis in axes}
        if node.op_type == "Squeeze" or not node.attributes.get_int("keepdims", 1):
            if not chosen <= spatial:
                return
            new_size = size - len(chosen)
        if node.op_type == "ReduceMean" and chosen == spatial and source.dtype == ir.DataType.FLOAT:
            # This op stays in onnxruntime's blocked layout, and ReduceMean doesn't.
            pooled = op.GlobalAveragePool(source)
            pooled.type = source.type
            last = op.Flatten(pooled) if new_size == 2 else _transposed(op, pooled, moved)
            replace(node.outputs[0], last)
            return
        _set_axes(node, [moved[axis] for axis in axes])
    else:
        return
    _set_input(node, 0, source)
    _transpose_outputs(node, new_size)


def _set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    old = node.inputs[index]
    node.replace_input_with(index, value)
    if old is not None:
        prune(old)


def _set_axes(node: ir.Node, axes: list[int]) -> None:
    if "axes" in node.attributes:  # Reductions before opset 18.
        node.attributes.add(ir.AttrInt64s("axes", axes))
    else:
        _set_input(node, 1, Builder(node).value(np.array(axes, "int64")))


def _transpose_outputs(node: ir.Node, size: int) -> None:
    """`node` now computes channels-first: hand its readers channels-last, as they expect."""
    assert node.graph is not None
    for output in node.outputs if size > 2 else ():
        back = ir.node("Transpose", [None], {"perm": _to_last(size)}, name=f"{output.name}_back")
        result = back.outputs[0]
        result.name, result.type, result.shape = back.name, output.type, output.shape
        node.graph.insert_after(node, back)
        back.meta["placed"] = True
        output.replace_all_uses_with(result, replace_graph_outputs=True)
        back.replace_input_with(0, output)
        if output.shape is not None:
            output.shape = ir.Shape([output.shape[int(a)] for a in np.argsort(_to_last(size))])


def _absorb_into_dense(node: ir.Node) -> None:
    """Flatten and then Dense can read channels-first, with the rows of the kernel reordered."""
    reshape = only_reader(node.outputs[0])
    if _channels_first(node.outputs[0]) is None or reshape is None or reshape.op_type != "Reshape":
        return
    dense, shape = only_reader(reshape.outputs[0]), node.outputs[0].shape
    if dense is None or dense.op_type != "MatMul" or rank(reshape.outputs[0]) != 2 or not shape:
        return
    kernel, sizes = constant(dense.inputs[1]), [n for n in shape[1:] if isinstance(n, int)]
    if kernel is None or kernel.ndim != 2 or only_reader(operands(dense)[1]) is None:
        return
    if len(sizes) == len(shape) - 1 and math.prod(sizes) == len(kernel):
        op = Builder(dense)
        rows = np.moveaxis(kernel.reshape(*sizes, -1), -2, 0).reshape(kernel.shape)
        _set_input(dense, 1, op.value(rows))
        _set_input(dense, 0, op.Flatten(node.inputs[0]))


def _reshape_if_nothing_moves(node: ir.Node) -> None:
    """A transpose that only moves axes of size 1 leaves the data where it is."""
    shape, perm = operands(node)[0].shape, _perm(node)
    if shape is None or not perm:
        return
    real = [axis for axis in perm if shape[axis] != 1]
    # In a Reshape, 0 copies the size at the same position.
    sizes = [0 if new == old else shape[old] for new, old in enumerate(perm)]
    if real == sorted(real) and all(isinstance(size, int) for size in sizes):
        replace(node.outputs[0], Builder(node).Reshape(node.inputs[0], np.array(sizes, "int64")))
