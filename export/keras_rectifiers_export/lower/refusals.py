"""Saying why a model has no ONNX form, and what to do about it."""

from collections.abc import Sequence

from ..capture.record import Graph, TfOp, foreign_ops
from ..capture.trace import place
from ..findings import Unconvertible

_HASHES = ("StringToHashBucket", "SparseCross", "RaggedCross", "Fingerprint")


def explain(blockers: Sequence[tuple[TfOp, NotImplementedError]], graph: Graph) -> str:
    """One sentence for each layer that blocks the export, then the ways out."""
    by_layer: dict[str | None, tuple[TfOp, NotImplementedError]] = {}
    for node, reason in blockers:
        by_layer.setdefault(node.layer, (node, reason))
    foreign = foreign_ops(graph)
    sentences = [
        f"The TensorFlow op {node.type} in {place(layer)} has no ONNX form"
        + (f": {reason}." if str(reason) else ".")
        for layer, (node, reason) in by_layer.items()
    ]
    ways = dict.fromkeys(_way_out(node, reason, foreign) for node, reason in by_layer.values())
    saves = [] if foreign else ["to_saved_model exports the model as it is."]
    return " ".join([*sentences, *filter(None, ways), *saves])


def _way_out(node: TfOp, reason: NotImplementedError, foreign: Sequence[TfOp]) -> str:
    if isinstance(reason, Unconvertible):
        return reason.advice
    if node.type.startswith(_HASHES):
        return (
            "In place of hashing text, use StringLookup with num_oov_indices=1. Or "
            "keep the trained weights: export keras.Model(hashing_layer.output, model.output), and "
            "run the hashing layer in Keras before the file."
        )
    if node.type.startswith(("Decode", "Parse")) and node.inputs[0].dtype.name == "string":
        return (
            "A file can't decode bytes. Do that before it, and export the model from the decoded "
            "tensors on. A SavedModel may have another signature that takes those."
        )
    if any(other.layer == node.layer and "PyFunc" not in other.type for other in foreign):
        return (
            "That layer uses an add-on of TensorFlow, so do its step before the file. For a "
            "keras-hub task, pass sample=model.preprocessor(texts), and the file starts at the "
            "token ids."
        )
    return (
        "Write that step with other keras.ops, or give `conversions=` a rule for the op or for "
        "its layer's class (docs/conversions.md)."
    )
