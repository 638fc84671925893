"""Rewriting a plain ONNX model into one that runs fast. Nothing here imports Keras.

Every rewrite is an identity, and keeps the marks that say which value is which layer's output.
"""

import onnx_ir as ir

from ..graph import edit
from .activations import rewrite_activations
from .attention import add_masks
from .channel_rules import rewrite_per_channel
from .excitation import keep_gates_blocked
from .first_convolution import read_photos_in_place
from .folding import fold_affine
from .missing_ops import spell_out
from .norms import centre_raw_inputs, keep_residuals_apart, recognize_norms
from .padding import fold_padding
from .positions import compute_only_what_is_read
from .precision import narrow_to_float32, to_float16
from .simplify import simplify
from .transposes import cancel_transposes


def optimize(
    model: ir.Model, optimize_for: str, dtype: str | None = None, notes: list[str] | None = None
) -> dict[str, int]:
    """Rewrite `model` in place, and say how often each thing was done. It may add to `notes`."""
    if dtype is not None:
        narrow_to_float32(model)
    # The fast forms count on float32's range and on its kernels.
    cpu = optimize_for == "cpu" and dtype in (None, "float32")
    simplify(model, share_formulas=False)
    done = recognize_norms(model)
    done += cancel_transposes(model)
    simplify(model, share_formulas=False)
    done += add_masks(model)
    done += compute_only_what_is_read(model)
    done += rewrite_activations(model, cpu)
    done += rewrite_per_channel(model, cpu, keep_thresholds=dtype == "float16")
    spell_out(model, cpu)
    done += fold_affine(model, cpu)
    done += fold_padding(model)
    if cpu:
        done += keep_gates_blocked(model)
        done += read_photos_in_place(model)
    centre_raw_inputs(model)
    simplify(model, share_formulas=True)
    if dtype == "float16":
        (notes if notes is not None else []).extend(to_float16(model))
    elif optimize_for == "cpu":
        keep_residuals_apart(model)
    edit.remove_unused(model)
    return dict(sorted(done.items()))
