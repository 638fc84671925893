"""LayerNormalization and RMS normalization, however they were typed."""

from collections import Counter
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import edit
from ..graph.builder import Builder
from ..graph.passes import Run
from ..graph.values import (
    axes_of,
    constant,
    dims,
    live_nodes,
    made_by,
    match,
    only_reader,
    operands,
    scalar,
    variables,
)

Value = ir.Value

_ROOT = ("Sqrt", ("Add", "mean", "epsilon"))
_SPELLINGS = [
    ("Div", "x", _ROOT),
    ("Mul", "x", ("Reciprocal", _ROOT)),
    ("Mul", "x", ("Div", 1, _ROOT)),
    ("Mul", "x", ("Mul", ("Reciprocal", _ROOT), "scale")),
    ("Div", ("Mul", "x", "scale"), _ROOT),
]


def recognize_norms(model: ir.Model, run: Run) -> Counter[str]:
    done: Counter[str] = Counter()
    for node in live_nodes(model, "Div", "Mul"):
        y = node.outputs[0]
        for spelling in _SPELLINGS if y.dtype == ir.DataType.FLOAT else ():
            found: dict[str, Value] = {}
            if match(y, spelling, found) and (kind := _rewrite(y, found)):
                done[kind] += 1
                break
    return done


def _trailing_mean(value: Value) -> tuple[Value, int] | None:
    """What `value` is the mean of, and over how many of its last axes."""
    node = made_by(value, "ReduceMean")
    if node is None or value.shape is None or not node.attributes.get_int("keepdims", 1):
        return None
    count, axes = len(dims(value)), axes_of(node) or []
    is_trailing = sorted(axis % count for axis in axes) == list(range(count - len(axes), count))
    return (operands(node)[0], len(axes)) if axes and is_trailing else None


def _rewrite(y: Value, found: dict[str, Value]) -> str | None:
    mean, epsilon = sorted(
        (found["mean"], found["epsilon"]), key=lambda v: v.const_value is not None
    )
    x, scale = found["x"], found.get("scale")
    if x.const_value is not None and scale is not None:
        x, scale = scale, x
    squares = _trailing_mean(mean)
    if squares is None or scalar(epsilon) is None or dims(x) != dims(y):
        return None
    if not match(squares[0], ("Mul", "x", "x"), {"x": x}):
        return None
    count = squares[1]
    shape = dims(x)[-count:]
    if not all(isinstance(n, int) for n in shape):
        return None

    def weight(value: Value | None) -> np.ndarray | None:
        array = constant(value)
        if array is None or any(n != 1 for n in array.shape[:-count]):
            return None
        return np.broadcast_to(array.reshape(array.shape[-count:]), shape).copy()  # type: ignore[arg-type]

    def absorb(y: Value, op_type: str) -> tuple[Value, np.ndarray | None]:
        reader = only_reader(y, op_type)
        other = next((v for v in operands(reader) if v is not y), None) if reader else None
        fits = (
            reader is not None and weight(other) is not None and dims(reader.outputs[0]) == dims(y)
        )
        return (reader.outputs[0], weight(other)) if reader and fits else (y, None)

    y, gamma = absorb(y, "Mul") if scale is None else (y, weight(scale))
    if scale is not None and gamma is None:
        return None
    gamma = np.ones(tuple(map(int, shape)), "float32") if gamma is None else gamma
    settings: dict[str, Any] = {"axis": -count, "epsilon": scalar(epsilon)}
    centred = made_by(x, "Sub")
    if centred and _trailing_mean(operands(centred)[1]) == (centred.inputs[0], count):
        y, beta = absorb(y, "Add")
        weights = [gamma] if beta is None else [gamma, beta]
        op = Builder.before(y.producer())
        edit.replace(y, op.LayerNormalization(centred.inputs[0], *weights, **settings))
        return "layer normalization"
    op = Builder.before(y.producer())
    if op.opset >= 23:
        edit.replace(y, op.RMSNormalization(x, gamma, **settings))
    else:  # The order that onnxruntime fuses into one kernel.
        mean = op.reduce("Mean", op.Pow(x, 2), range(-count, 0), keep=True)
        normalized = op.Div(x, op.Sqrt(op.Add(mean, scalar(epsilon))))
        with op.annotating(in_fusion=True):
            edit.replace(y, op.Mul(normalized, gamma))
    return "RMS normalization"


def keep_residuals_apart(model: ir.Model, run: Run) -> Counter[str]:
    """onnxruntime fuses an Add into the norm after it, with a kernel that is five times slower."""
    done: Counter[str] = Counter()
    applies = run.is_for_cpu and run.dtype != "float16"
    for node in live_nodes(model, "LayerNormalization") if applies else ():
        if (add := made_by(node.inputs[0], "Add")) and len(variables(add)) == 2:
            add.op_type = "Sum"
            done["sums kept apart"] += 1
    return done
