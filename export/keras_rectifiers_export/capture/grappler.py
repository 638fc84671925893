"""The rewrites of TensorFlow's graph optimizer that change a result by more than rounding.

`predict` runs with them, so the record has them too: log(softmax(x)) is finite there, though the
softmax alone underflows.
"""

from collections.abc import Mapping

import numpy as np

from .constants import Constants
from .record import Tensor, TfOp


def rewrite_of(
    op: TfOp, makers: Mapping[Tensor, TfOp], constants: Constants
) -> tuple[str, Tensor] | None:
    """The type and the input of the one op that `predict` runs for `op` and the one before it."""

    def maker_of(tensor: Tensor) -> TfOp | None:
        maker = makers.get(tensor)
        return maker_of(maker.inputs[0]) if maker and maker.type == "Identity" else maker

    def is_one(tensor: Tensor) -> bool:
        return tensor.shape == () and np.array_equal(constants.value_of(tensor), 1)

    if op.type not in ("Log", "Sub") or not op.outputs[0].dtype.is_floating:
        return None
    if (before := maker_of(op.inputs[0])) is None:
        return None
    if op.type == "Sub":
        return (
            ("Expm1", before.inputs[0]) if before.type == "Exp" and is_one(op.inputs[1]) else None
        )
    if before.type in ("Add", "AddV2"):
        orders = (before.inputs, before.inputs[::-1])
        return next((("Log1p", x) for x, other in orders if is_one(other)), None)
    return ("LogSoftmax", before.inputs[0]) if before.type == "Softmax" else None
