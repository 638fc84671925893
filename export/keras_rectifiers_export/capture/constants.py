"""Computing the tensors of a record that depend on no input."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..aliases import TfTensor
from .draws import is_draw
from .record import Tensor, TfOp
from .replay import run_op


def can_fold(op: TfOp) -> bool:
    """Whether it is one kernel of TensorFlow's own, and draws nothing."""
    is_plain = not op.bodies and "PyFunc" not in op.type and not is_draw(op)
    return is_plain and hasattr(tf.raw_ops, op.type)


def fold(op: TfOp, inputs: Sequence[TfTensor]) -> Sequence[TfTensor] | None:
    """Its outputs for constant inputs. None if it fails, as in a branch that is never taken."""
    try:
        with tf.init_scope(), tf.device("CPU"):
            return run_op(op, inputs)
    except tf.errors.OpError:
        return None


class Constants:
    """Is told of the ops in running order, and computes a value only when it is asked for."""

    def __init__(self, ops: Iterable[TfOp] = ()) -> None:
        self._makers: dict[Tensor, TfOp] = {}
        for op in ops:
            self.note(op)

    def note(self, op: TfOp) -> None:
        if can_fold(op) and not op.schema.is_stateful and all(map(self.knows, op.inputs)):
            self._makers.update(dict.fromkeys(op.outputs, op))

    def knows(self, tensor: Tensor) -> bool:
        return tensor.value is not None or tensor in self._makers

    def value_of(self, tensor: Tensor) -> Any:
        """An eager tensor, or None if the value isn't known."""
        values: dict[Tensor, Any] = {}
        waiting = [tensor] if tensor in self._makers else []
        while waiting:
            op = self._makers[waiting[-1]]
            if missing := [x for x in op.inputs if x.value is None and x not in values]:
                waiting += missing
                continue
            results = fold(op, [values.get(x, x.value) for x in op.inputs])
            if results is None:
                return None
            values.update(zip(op.outputs, results, strict=True))
            waiting.pop()
        return values.get(tensor, tensor.value)


def table_of(op: TfOp) -> tuple[np.ndarray, np.ndarray]:
    """The keys and values that a lookup op reads, in an order that never varies."""
    keys, values = tf.raw_ops.LookupTableExportV2(
        table_handle=op.inputs[0].value, Tkeys=op.attrs["Tin"], Tvalues=op.attrs["Tout"]
    )
    keys, values = keys.numpy(), values.numpy()
    by = values if values.dtype != object and len(np.unique(values)) == len(values) else keys
    order = np.argsort(by, kind="stable")
    return keys[order], values[order]
