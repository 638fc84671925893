"""Each workaround for tf2onnx is still needed. When a test here fails, delete its workaround."""

import numpy as np
import pytest
from keras import layers, ops

from exporting import chain
from keras_rectifiers_export import ExportError, to_onnx
from keras_rectifiers_export.convert import graph_def, handlers

SLOPES = np.float32([0.1, 0.2, 0.3, 0.4])
CAPTURED = ops.ones((6, 6, 6, 4))


@pytest.mark.parametrize(
    ("op", "function", "dtype"),
    [
        ("Erfc", ops.erfc, "float32"),
        ("Expm1", ops.expm1, "float32"),
        ("Log1p", ops.log1p, "float32"),
        ("SelectV2", lambda x: ops.where(x > 0, ops.sqrt(x), x), "float32"),
        ("Elu", ops.elu, "float64"),
        ("Selu", ops.selu, "float64"),
        ("Softplus", ops.softplus, "float64"),
        ("LeakyRelu", ops.leaky_relu, "float64"),
    ],
)
def test_a_handler(op, function, dtype, path, monkeypatch):
    model = chain((4,), layers.Activation(function, dtype=dtype), dtype=dtype)
    to_onnx(model, path)
    monkeypatch.delitem(handlers.HANDLERS, op)
    with pytest.raises(ExportError):
        to_onnx(model, path)


@pytest.mark.parametrize(
    ("module", "step", "make"),
    [
        (
            graph_def,
            "_make_constant",
            lambda: layers.Lambda(lambda x: x + CAPTURED),
        ),
        (graph_def, "_allow_inlining", lambda: layers.Conv3D(4, 2, groups=2)),
        (graph_def, "_sign_without_bitcast", lambda: layers.Lambda(lambda x: ops.argmax(x, -1))),
        (
            graph_def,
            "_hide_from_pattern_rewriters",
            lambda: layers.Lambda(lambda x: x * ops.cast(x > SLOPES, "float32")),
        ),
        (handlers, "set_missing_groups", lambda: layers.Conv3D(4, 2, groups=2)),
    ],
)
def test_a_step(module, step, make, path, monkeypatch):
    model = chain((6, 6, 6, 4), make())
    to_onnx(model, path)
    monkeypatch.setattr(module, step, lambda *_: None)
    with pytest.raises((ExportError, ValueError)):
        to_onnx(model, path)
