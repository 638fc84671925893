"""Folding constant scales and shifts into the Conv or MatMul before or after them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .graphs import (
    Builder,
    broadcasts_into,
    constant,
    live_nodes,
    made_by,
    only_reader,
    operands,
    rank,
    replace,
)
from .layout import follows_convolution

# (x + shift)·W rounds worse as x·W + shift·W when a large shift cancels x, as a mean does.
_LARGEST_SHIFT = 2.0
# Ops that give the same result before or after a scalar scale and shift.
_TRANSPARENT = {"Flatten", "GlobalAveragePool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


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


def fold_affine(model: ir.Model, cpu: bool) -> Counter[str]:
    done: Counter[str] = Counter()
    # Backwards first, which is always exact and has no bias to add.
    for fold in (_into_producer, _into_reader, *([_into_batch_normalization] if cpu else [])):
        seen: set[ir.Node] = set()
        for node in live_nodes(model):
            if node not in seen and (affine := _run_from(node, seen)) and (label := fold(affine)):
                done[label] += 1
    return done


def _step(node: ir.Node | None) -> tuple[ir.Value, np.ndarray, np.ndarray] | None:
    """x, scale and shift, if the node is x·scale + shift."""
    if node is None or node.op_type not in ("Add", "Sub", "Mul", "Div"):
        return None
    left, right = map(constant, node.inputs)
    array = right if left is None else left
    if array is None or (left is not None and (right is not None or node.op_type == "Div")):
        return None
    if array.dtype != np.float32 or not np.isfinite(array).all():
        return None
    x, c, one, zero = (
        operands(node)[left is not None],
        array.astype(float),
        np.ones(()),
        np.zeros(()),
    )
    if node.op_type == "Div":
        return (x, 1 / c, zero) if c.all() else None
    if node.op_type == "Sub":
        return (x, one, -c) if left is None else (x, -one, c)
    return (x, c, zero) if node.op_type == "Mul" else (x, one, c)


def _run_from(first: ir.Node, seen: set[ir.Node]) -> _Affine | None:
    affine = None
    node: ir.Node | None = first
    while node is not None and node.graph is first.graph and (step := _step(node)):
        seen.add(node)
        x, scale, shift = step
        affine = affine or _Affine(x, x, np.ones(()), np.zeros(()), 0)
        scale, shift = affine.scale * scale, affine.shift * scale + shift
        affine = _Affine(affine.x, node.outputs[0], scale, shift, affine.length + 1)
        node = only_reader(affine.y)
    return affine


def _kernel(node: ir.Node | None) -> np.ndarray | None:
    """The weights of a Conv or MatMul, if they are its own to change."""
    if node is None or node.op_type not in ("Conv", "MatMul"):
        return None
    arrays = [constant(value) for value in operands(node)[1:]]
    if any(array is None for array in arrays) or only_reader(operands(node)[1]) is None:
        return None
    kernel = arrays[0]
    return kernel if kernel is not None and (node.op_type == "Conv" or kernel.ndim == 2) else None


def _bias(conv: ir.Node) -> np.ndarray:
    bias = constant(conv.inputs[2]) if len(conv.inputs) > 2 else None
    return np.zeros(()) if bias is None else bias


def _set_weights(node: ir.Node, kernel: np.ndarray, bias: np.ndarray | None = None) -> bool:
    arrays = [kernel] if bias is None else [kernel, bias.astype("float32")]
    if not all(np.isfinite(array).all() for array in arrays):
        return False
    node.resize_inputs(max(len(node.inputs), len(arrays) + 1))
    for index, array in enumerate(arrays, 1):
        old = node.inputs[index]
        node.replace_input_with(index, Builder(node).value(array))
        if old is not None and not old.uses() and old.is_initializer() and old.graph is not None:
            old.graph.initializers.pop(str(old.name))  # Now, so that only one copy is ever held.
    return True


def _times(kernel: np.ndarray, factor: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return kernel if (factor == 1).all() else kernel * factor.astype("float32")


def _into_producer(affine: _Affine) -> str | None:
    node = affine.x.producer()
    kernel = _kernel(node)
    if node is None or kernel is None or only_reader(affine.x) is None:
        return None
    if node.op_type == "Conv":
        if (vectors := affine.per_channel(kernel.ndim, 1, len(kernel))) is None:
            return None
        scale, shift = vectors
        scaled = _times(kernel, scale.reshape(-1, *[1] * (kernel.ndim - 1)))
        if not _set_weights(node, scaled, _bias(node) * scale + shift):
            return None
        replace(affine.y, affine.x)
    else:
        vectors = affine.per_channel(rank(affine.x) or 1, -1, kernel.shape[1])
        if vectors is None or (affine.length == 1 and (affine.scale == 1).all()):
            return None
        if not _set_weights(node, _times(kernel, vectors[0])):
            return None
        bias, op = vectors[1].astype("float32"), Builder(affine.y.producer())
        replace(affine.y, op.Add(affine.x, bias) if bias.any() else affine.x)
    # A convolution's own bias arrives as an Add, and putting it back is no news.
    return None if affine.length == 1 and (affine.scale == 1).all() else "scales and shifts folded"


def _into_reader(affine: _Affine) -> str | None:
    if np.abs(affine.shift).max() > _LARGEST_SHIFT:
        return None
    if not all(broadcasts_into(array, affine.x) for array in (affine.scale, affine.shift)):
        return None
    scalar = affine.scale.size == affine.shift.size == 1
    value, node = affine.y, only_reader(affine.y)
    while scalar and node is not None and node.inputs[0] is value:
        is_max = node.op_type == "MaxPool" and affine.scale.item() > 0
        if node.op_type not in _TRANSPARENT and not is_max:
            break
        value, node = node.outputs[0], only_reader(node.outputs[0])
    if scalar:
        affine.scale, affine.shift = affine.scale.reshape(()), affine.shift.reshape(())
    kernel = _kernel(node)
    if node is None or kernel is None or node.inputs[0] is not value:
        return None
    if not (_before_conv if node.op_type == "Conv" else _before_matmul)(affine, node, kernel):
        return None
    replace(affine.y, affine.x)
    return "scales and shifts folded"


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
        replace(add.outputs[0], Builder(add).Add(step[0], (step[2] + extra).astype("float32")))
    return True


def _into_batch_normalization(affine: _Affine) -> str | None:
    """Between convolutions a Mul or Add leaves the blocked layout, and this op doesn't."""
    shape, reader = affine.x.shape, only_reader(affine.y)
    if shape is None or len(shape) != 4 or not isinstance(shape[1], int):
        return None
    if not follows_convolution(affine.x) or np.abs(affine.shift).max() > _LARGEST_SHIFT:
        return None
    if affine.scale.size == 1 and reader is not None and made_by(reader.outputs[0], "Sigmoid"):
        return None  # onnxruntime fuses x·Sigmoid(beta·x) whole.
    if (vectors := affine.per_channel(4, 1, shape[1])) is None:
        return None
    ones = np.ones(shape[1], "float32")
    scale, shift = (vector.astype("float32") for vector in vectors)
    op = Builder(affine.y.producer())
    replace(affine.y, op.BatchNormalization(affine.x, scale, shift, 0 * ones, ones, epsilon=0.0))
    return "scales and shifts kept in the blocked layout"
