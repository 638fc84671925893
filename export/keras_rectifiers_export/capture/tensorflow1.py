"""What the graphs of TensorFlow 1 have in place of resources, If and While."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from ..errors import ExportError
from .record import Graph, Tensor, TfOp, constant_tensor

VARIABLES = ("Variable", "VariableV2")
_WAY_OUT = (
    "Save the model again with tf.compat.v1.enable_control_flow_v2(), or export its Keras file."
)


def value_of(variable: TfOp) -> Tensor:
    """Such a variable is known by its name, and only a graph can read it."""
    settings = {key: variable.attrs[key] for key in ("shape", "dtype", "container", "shared_name")}
    with tf.init_scope():
        read = tf.compat.v1.wrap_function(
            lambda: tf.identity(tf.raw_ops.VariableV2(**settings)), []
        )
        return constant_tensor(read())


class Switches:
    """Follows the branches whose condition is a constant, such as a flag for training.

    A Switch sends its input to one of two outputs. All after the other is dead, up to a Merge.
    """

    def __init__(self, constant_of: Callable[[Tensor], Any]) -> None:
        self._constant_of = constant_of
        self._dead: set[Tensor] = set()
        self._dead_nodes: set[str] = set()

    def outputs_of(self, name: str, op: TfOp, controls: Collection[str]) -> Sequence[Tensor] | None:
        """None for an op that has to run."""
        live = [x for x in op.inputs if x not in self._dead]
        is_merge = op.type in ("Merge", "RefMerge")
        if is_merge and len(live) == 1:
            return [live[0], constant_tensor(op.inputs.index(live[0]))]
        is_dead = not live if is_merge else len(live) < len(op.inputs)
        if is_dead or (not is_merge and not self._dead_nodes.isdisjoint(controls)):
            self._dead.update(op.outputs)
            self._dead_nodes.add(name)
            return op.outputs
        if op.type in ("Switch", "RefSwitch"):
            data, condition = op.inputs
            if (is_true := self._constant_of(condition)) is not None:
                unused = op.outputs[0 if is_true else 1]
                self._dead.add(unused)
                return [unused, data] if is_true else [data, unused]
        return None


def require_no_loop(op_types: Collection[str]) -> None:
    if "NextIteration" in op_types:
        raise ExportError(
            "The model has a loop in TensorFlow 1's form, as dynamic_rnn and while_loop made "
            f"there, and we don't convert those. {_WAY_OUT}"
        )


def require_no_branch(graph: Graph) -> None:
    if any(op.type.endswith(("Switch", "Merge")) for op in graph.all_ops()):
        raise ExportError(
            "The model has a branch in TensorFlow 1's form, whose condition depends on an input, "
            f"and we don't convert those. {_WAY_OUT}"
        )
