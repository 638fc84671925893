"""Which release of onnxruntime a file needs, from the opsets and kernels that each one has."""

import onnx_ir as ir

_OLDEST = (1, 17)
# The newest opset of each release.
_OPSETS = {
    20: _OLDEST,
    21: (1, 18),
    22: (1, 21),
    23: (1, 23),
    25: (1, 24),
    26: (1, 25),
    28: (1, 32),
}
_NARROW = "int8 int16 uint8 uint16 uint32 uint64"
# Kernels that came after the oldest release: ops, the dtypes of their first input, and the release.
_LATER_KERNELS = [
    ("ArgMax ArgMin ReduceMean", "int64", (1, 20)),
    ("ReduceProd", "float64", (1, 20)),
    ("Add Div Equal Greater GreaterOrEqual Less LessOrEqual Mul Sub", _NARROW, (1, 21)),
    ("Neg", "int16", (1, 21)),
    ("Max Min", "int8 uint8", (1, 24)),
    ("TopK", "int8 int16 uint8", (1, 26)),
]
_FIRST_RELEASE = {
    (op_type, dtype): release
    for op_types, dtypes, release in _LATER_KERNELS
    for op_type in op_types.split()
    for dtype in dtypes.split()
}


def oldest_runtime(model: ir.Model) -> str:
    """Call it while the graph's values still have their types."""
    opset = model.opset_imports[""]
    needs = [_OPSETS[min(newest for newest in _OPSETS if newest >= opset)]]
    for node in model.graph.all_nodes():
        if (x := next(iter(node.inputs), None)) is not None and x.dtype is not None:
            needs.append(_FIRST_RELEASE.get((node.op_type, x.dtype.numpy().name), _OLDEST))
    return "{}.{}".format(*max(needs))
