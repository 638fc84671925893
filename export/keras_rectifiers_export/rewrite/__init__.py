"""Rewriting a converted ONNX model into one that runs fast. Nothing here imports Keras."""

import onnx_ir as ir

from . import tidy
from .activations import rewrite_activations
from .channel_rules import rewrite_per_channel
from .folding import fold_affine
from .transposes import cancel_transposes


def rewrite(model: ir.Model, optimize_for: str) -> dict[str, int]:
    """Rewrite `model` in place, and say how often each thing was done."""
    cpu = optimize_for == "cpu"
    tidy.fold_constants(model)
    done = cancel_transposes(model)
    tidy.infer_shapes(model)
    done += rewrite_activations(model, cpu)
    done += rewrite_per_channel(model, cpu)
    tidy.infer_shapes(model)
    done += fold_affine(model, cpu)
    return dict(sorted(done.items()))
