"""Folding constant scales and shifts into the Conv or MatMul before or after them."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import marks
from ..graph.annotations import node_info, value_info
from ..graph.builder import Builder
from ..graph.edit import replace, set_input
from ..graph.passes import Run
from ..graph.values import (
    RESHAPES,
    broadcasts_into,
    constant,
    live_nodes,
    only_reader,
    operands,
    rank,
)
from .blocked_layout import follows_convolution
from .precision import is_modest_in_float16
from .tied_tables import tied_products

# (x + shift)·W rounds worse as x·W + shift·W when a large shift cancels x, as a mean does.
_LARGEST_SHIFT = 2.0
# Ops that give the same result before or after a scalar scale and shift.
_TRANSPARENT = {"GlobalAveragePool", "Transpose", *RESHAPES}
# Adding this much and taking it off again is a way to round, and no shift.
_ROUNDING_SHIFT = 2.0**16


@dataclass
class _Affine:
    """y = scale·x + shift, from a run of nodes whose inner values nothing else reads."""

    x: ir.Value
    y: ir.Value
    scale: np.ndarray
    shift: np.ndarray
    length: int

    def per_channel(self, size: int, axis: int, channels: int) -> list[np.ndarray] | None:
        """The scale and shift as vectors, if they vary along `axis` of `size` axes at most."""
        wanted = tuple(channels if index == axis % size else 1 for index in range(size))
        try:
            return [np.broadcast_to(a, wanted).ravel() for a in (self.scale, self.shift)]
        except ValueError:
            return None


def fold_affine(model: ir.Model, run: Run) -> Counter[str]:
    done: Counter[str] = Counter()
    for product, _ in tied_products(model):
        value_info(operands(product)[1]).is_tied = True
    # Backwards first, which is always exact and has no bias to add.
    folds = [_into_producer, _into_reader]
    if run.dtype == "float16":
        # What a scale takes is raw, such as an income, and would be cast where its result was.
        folds = [_into_half_producer]
    if run.cpu:
        folds.append(_into_batch_normalization)
    for fold in folds:
        seen: set[ir.Node] = set()
        for node in live_nodes(model):
            if (
                node not in seen
                and (affine := _affine_from(node, seen))
                and (label := fold(affine))
            ):
                done[label] += 1
    return done


def _step(node: ir.Node | None) -> tuple[ir.Value, np.ndarray, np.ndarray] | None:
    """x, scale and shift, if the node is x·scale + shift."""
    if (
        node is None
        or node.op_type not in ("Add", "Sub", "Mul", "Div")
        or node_info(node).in_fusion
    ):
        return None
    left, right = map(constant, node.inputs)
    array = right if left is None else left
    if array is None or (left is not None and (right is not None or node.op_type == "Div")):
        return None
    if array.dtype != np.float32 or not np.isfinite(array).all():
        return None
    x = operands(node)[0 if left is None else 1]
    c, one, zero = array.astype(float), np.ones(()), np.zeros(())
    if node.op_type == "Div":
        return (x, 1 / c, zero) if c.all() else None
    if node.op_type == "Sub":
        return (x, one, -c) if left is None else (x, -one, c)
    return (x, c, zero) if node.op_type == "Mul" else (x, one, c)


def _affine_from(first: ir.Node, seen: set[ir.Node]) -> _Affine | None:
    affine = None
    node: ir.Node | None = first
    while node is not None and node.graph is first.graph and (step := _step(node)):
        x, scale, shift = step
        if affine and shift.any() and np.abs(affine.shift).max() >= _ROUNDING_SHIFT:
            break
        seen.add(node)
        affine = affine or _Affine(x, x, np.ones(()), np.zeros(()), 0)
        scale, shift = affine.scale * scale, affine.shift * scale + shift
        affine = _Affine(affine.x, node.outputs[0], scale, shift, affine.length + 1)
        node = only_reader(affine.y)
    return affine


def _kernel(node: ir.Node | None) -> np.ndarray | None:
    """The weights of a Conv or MatMul, if they are its own to change."""
    if node is None or node.op_type not in ("Conv", "ConvTranspose", "MatMul"):
        return None
    arrays = [constant(value) for value in operands(node)[1:]]
    if any(array is None for array in arrays) or only_reader(operands(node)[1]) is None:
        return None
    kernel = None if value_info(operands(node)[1]).is_tied else arrays[0]
    return kernel if kernel is not None and (node.op_type != "MatMul" or kernel.ndim == 2) else None


def _bias(conv: ir.Node) -> np.ndarray:
    bias = constant(conv.inputs[2]) if len(conv.inputs) > 2 else None
    return np.zeros(()) if bias is None else bias


def _set_weights(node: ir.Node, kernel: np.ndarray, bias: np.ndarray | None = None) -> bool:
    arrays = [kernel] if bias is None else [kernel, bias.astype("float32")]
    if not all(np.isfinite(array).all() for array in arrays):
        return False
    for index, array in enumerate(arrays, 1):
        set_input(node, index, Builder.value(array))
    return True


def _times(kernel: np.ndarray, factor: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return kernel if (factor == 1).all() else kernel * factor.astype("float32")


def _into_producer(affine: _Affine) -> str | None:
    node = affine.x.producer()
    kernel = _kernel(node)
    if node is None or kernel is None or only_reader(affine.x) is None:
        return None
    if not all(broadcasts_into(array, affine.x) for array in (affine.scale, affine.shift)):
        return None
    if node.op_type != "MatMul":
        axis = int(node.op_type == "ConvTranspose")  # Where the kernel has its filters.
        if (vectors := affine.per_channel(kernel.ndim, 1, kernel.shape[axis])) is None:
            return None
        scale, shift = vectors
        scaled = _times(kernel, scale.reshape(-1, *[1] * (kernel.ndim - 1 - axis)))
        if not _set_weights(node, scaled, _bias(node) * scale + shift):
            return None
        marks.forget(affine.x)
        replace(affine.y, affine.x)
    else:
        vectors = affine.per_channel(rank(affine.x) or 1, -1, kernel.shape[1])
        if vectors is None or (affine.length == 1 and (affine.scale == 1).all()):
            return None
        if not _set_weights(node, _times(kernel, vectors[0])):
            return None
        if (affine.scale != 1).any():
            marks.forget(affine.x)
        bias, op = vectors[1].astype("float32"), Builder.before(affine.y.producer())
        replace(affine.y, op.Add(affine.x, bias) if bias.any() else affine.x)
    # A convolution's own bias arrives as an Add, and putting it back is no news.
    return None if affine.length == 1 and (affine.scale == 1).all() else "scales and shifts folded"


def _into_half_producer(affine: _Affine) -> str | None:
    """A large scale or shift gives raw values, as at the end of a regression."""
    is_modest = all(map(is_modest_in_float16, (affine.scale, affine.shift)))
    return _into_producer(affine) if is_modest else None


def _into_reader(affine: _Affine) -> str | None:
    if not all(broadcasts_into(array, affine.x) for array in (affine.scale, affine.shift)):
        return None
    scalar = affine.scale.size == affine.shift.size == 1
    if scalar:
        affine.scale, affine.shift = affine.scale.reshape(()), affine.shift.reshape(())
    passed, seen, padded = [affine.y], affine, False
    while (node := only_reader(passed[-1])) and node.inputs[0] is passed[-1]:
        is_max = node.op_type == "MaxPool" and bool((affine.scale > 0).all())
        if node.op_type == "Transpose" and not scalar:
            order, count = node.attributes.get_ints("perm"), rank(passed[-1]) or 0
            arrays = (
                a.reshape((1,) * (count - a.ndim) + a.shape) for a in (seen.scale, seen.shift)
            )
            seen = _Affine(affine.x, affine.y, *(a.transpose(order) for a in arrays), affine.length)  # type: ignore[call-arg,arg-type]
        elif node.op_type == "Pad" and len(node.inputs) == 2 and _keeps_channels(node, seen):
            padded = True
        elif not scalar or (node.op_type not in _TRANSPARENT and not is_max):
            break
        passed.append(node.outputs[0])
    kernel = _kernel(node)
    if node is None or kernel is None or node.inputs[0] is not passed[-1]:
        return None
    fold = {"Conv": _before_conv, "MatMul": _before_matmul}.get(node.op_type)
    if fold is None:
        return None
    # A shift can't pass zero padding, and x·W + shift·W loses the digits of a small x + shift.
    exact = not padded and np.abs(affine.shift).max() <= _LARGEST_SHIFT and _is_rounded(affine.x)
    x = affine.x
    if not ((exact or not affine.shift.any()) and fold(seen, node, kernel)):
        if (affine.scale == 1).all() or not affine.scale.all():
            return None
        with np.errstate(over="ignore"):
            shift = (affine.shift / affine.scale).astype("float32")
        only_scale = dataclasses.replace(seen, shift=np.zeros(()))
        if not np.isfinite(shift).all() or not fold(only_scale, node, kernel):
            return None
        x = Builder.before(affine.y.producer()).Add(x, shift)
    for value in passed:
        marks.forget(value)
    replace(affine.y, x)
    return "scales and shifts folded"


def _keeps_channels(pad: ir.Node, affine: _Affine) -> bool:
    """Whether the axes that are padded are ones along which the scale doesn't vary."""
    widths = constant(pad.inputs[1])
    if widths is None:
        return affine.scale.size == 1
    grows = np.asarray(widths.reshape(2, -1).any(axis=0))
    return all(n == 1 or not g for n, g in zip(affine.scale.shape[::-1], grows[::-1], strict=False))


def _is_rounded(x: ir.Value) -> bool:
    """Whether `x` comes from weights, and so carries a rounding of its own size already."""
    for _ in range(16):
        node = x.producer()
        if node is None or node.op_type in ("Conv", "MatMul"):
            return node is not None
        x = next((v for v in operands(node) if v.const_value is None), x)
    return False


def _before_conv(affine: _Affine, conv: ir.Node, kernel: np.ndarray) -> bool:
    groups = conv.attributes.get_int("group") or 1
    vectors = affine.per_channel(kernel.ndim, 1, groups * kernel.shape[1])
    padded = any(conv.attributes.get_ints("pads") or ()) or (
        str(conv.attributes.get_string("auto_pad")).startswith("SAME") and max(kernel.shape[2:]) > 1
    )
    if vectors is None or (padded and affine.shift.any()):  # The padding isn't shifted.
        return False
    # For each filter, the values of the input channels that its group reads.
    scale, shift = (
        np.repeat(v.reshape(groups, -1, *[1] * (kernel.ndim - 2)), len(kernel) // groups, axis=0)
        for v in vectors
    )
    extra = (kernel * shift).reshape(len(kernel), -1).sum(axis=1)
    return _set_weights(conv, _times(kernel, scale), _bias(conv) + extra)


def _before_matmul(affine: _Affine, matmul: ir.Node, kernel: np.ndarray) -> bool:
    vectors = affine.per_channel(rank(matmul.inputs[0]) or 1, -1, len(kernel))
    if vectors is None:
        return False
    extra = vectors[1] @ kernel
    add = only_reader(matmul.outputs[0])
    step = _step(add) if add is not None and add.op_type == "Add" else None
    if extra.any() and step is None:  # No bias to take the shift.
        return False
    if not _set_weights(matmul, _times(kernel, vectors[0][:, None])):
        return False
    if add is not None and step is not None and extra.any():
        marks.forget(matmul.outputs[0])
        replace(
            add.outputs[0], Builder.before(add).Add(step[0], (step[2] + extra).astype("float32"))
        )
    return True


def _into_batch_normalization(affine: _Affine) -> str | None:
    """Between convolutions a Mul or Add leaves the blocked layout, and this op doesn't."""
    shape, reader = affine.x.shape, only_reader(affine.y)
    if shape is None or len(shape) != 4 or not isinstance(shape[1], int):
        return None
    if not follows_convolution(affine.x) or np.abs(affine.shift).max() > _LARGEST_SHIFT:
        return None
    if affine.scale.size == 1 and reader is not None and reader.op_type == "Sigmoid":
        return None  # onnxruntime fuses x·Sigmoid(beta·x) whole.
    if (vectors := affine.per_channel(4, 1, shape[1])) is None:
        return None
    ones = np.ones(shape[1], "float32")
    scale, shift = (vector.astype("float32") for vector in vectors)
    op = Builder.before(affine.y.producer())
    replace(affine.y, op.BatchNormalization(affine.x, scale, shift, 0 * ones, ones, epsilon=0.0))
    return "scales and shifts kept in the blocked layout"
