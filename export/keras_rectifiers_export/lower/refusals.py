"""Saying why a model has no ONNX form, and what to do about it."""

from collections.abc import Sequence

from ..capture.record import Graph, Op, foreign_ops
from ..capture.trace import place

_HASHES = ("StringToHashBucket", "SparseCross", "RaggedCross", "Fingerprint")


def explain(blockers: Sequence[tuple[Op, str]], graph: Graph) -> str:
    """One sentence for each layer that blocks the export, then the ways out."""
    by_layer: dict[str | None, tuple[Op, str]] = {}
    for op, reason in blockers:
        by_layer.setdefault(op.layer, (op, reason))
    foreign = foreign_ops(graph)
    sentences = [
        f"The TensorFlow op {op.type} in {place(layer)} has no ONNX form"
        + (f": {reason}." if reason else ".")
        for layer, (op, reason) in by_layer.items()
    ]
    ways = dict.fromkeys(_way_out(op, reason, foreign) for op, reason in by_layer.values())
    saves = [] if foreign else ["to_saved_model exports the model as it is."]
    return " ".join([*sentences, *filter(None, ways), *saves])


def _way_out(op: Op, reason: str, foreign: Sequence[Op]) -> str:
    if "opset=" in reason:
        return ""
    if "float8" in reason:
        return (
            'Export the model from before model.quantize("float8"), with dtype="int8" if you like.'
        )
    if op.type.startswith(_HASHES):
        return (
            "In place of hashing, use StringLookup or IntegerLookup with num_oov_indices=1. Or "
            "keep the trained weights: export keras.Model(hashing_layer.output, model.output), and "
            "run the hashing layer in Keras before the file."
        )
    is_text = any(x.dtype.name == "string" for x in (*op.inputs, *op.outputs))
    if is_text or any(other.layer == op.layer and "PyFunc" not in other.type for other in foreign):
        return (
            "Prepare the text before the file. For a keras-hub task, pass "
            "sample=model.preprocessor(texts), and the file starts at the token ids."
        )
    return "Write that step with other keras.ops, or move it out of the model."
