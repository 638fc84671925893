"""Formulas that look like an activation, and differ at a point, on NaN or in their last digits."""

import numpy as np
import pytest
from keras import ops
from scipy import special

import keras_rectifiers as kr
from exporting import Step, chain, run
from keras_rectifiers_export import to_onnx

X = np.float32([np.nan, -999, -40, -7.5, -1, -1e-6, 0, 3e-7, 0.5, 2.0005, 4, 77, 65535])[:, None]
targets = pytest.mark.parametrize("target", ["cpu", "portable"])

# Each is written once, for `keras.ops` and for NumPy.
GUARDED = {
    "sentinel": lambda m, x: m.maximum(m.where(m.equal(x, 65535.0), 0.0, x), 0.0),
    "negative sentinel": lambda m, x: m.where(m.equal(x, -999.0), 0.0, m.maximum(x, 0.1 * x)),
    "narrow band": lambda m, x: m.where(m.abs(x - 2.0005) < 1e-4, -1.0, m.maximum(x, 0.0)),
    "sentinel after a scale": lambda m, x: m.where(m.equal(2 * x, 154.0), 0.0, m.maximum(x, 0.0)),
    "NaN to 0": lambda m, x: m.where(x > 0, x, 0.0),
    "NaN kept": lambda m, x: m.where(x < 0, 0.0, x),
    "NaN to 0 above a threshold": lambda m, x: m.where(x > 1, x, 0.0),
    "NaN to a fill": lambda m, x: m.maximum(m.where(m.isnan(x), 5.0, x), 0.0),
    "NaN to the square's 0": lambda m, x: m.where(x >= 0, x * x, 0.0),
    "NaN to the cap": lambda m, x: m.where(x < 6, m.maximum(x, 0.0), 6.0),
    "a small clip": lambda m, x: m.minimum(m.maximum(x, -3.0), 3.0),
    "ELU + 1": lambda m, x: m.where(x > 0, x + 1, m.exp(m.minimum(x, 0.0))),
}


@targets
@pytest.mark.parametrize("name", GUARDED)
def test_guards_and_small_values_survive(name, target, path):
    to_onnx(chain((1,), Step(lambda x: GUARDED[name](ops, x))), path, optimize_for=target)
    np.testing.assert_allclose(run(path, X), GUARDED[name](np, X), rtol=1e-6)


@targets
@pytest.mark.parametrize(
    "make",
    [lambda: kr.TRec(0.3, True), lambda: kr.JumpReLU(0.3), lambda: kr.JumpReLU(0.3, axis=None)],
)
def test_nan_goes_through_a_threshold(make, target, path):
    to_onnx(chain((1,), make()), path, optimize_for=target)
    np.testing.assert_array_equal(run(path, X), np.where(X <= 0.3, 0, X))


@targets
@pytest.mark.parametrize(
    ("formula", "truth"),
    [
        (lambda x: ops.log(ops.sigmoid(x)), special.log_expit),
        (lambda x: ops.log(kr.functional.softplus(x)), lambda x: np.log(np.logaddexp(0, x))),
        (lambda x: ops.log(-ops.silu(x)), lambda x: np.log(-x * special.expit(x))),
        (lambda x: 1 / ops.sigmoid(x), lambda x: 1 / special.expit(x)),
    ],
)
def test_a_tail_that_is_magnified_keeps_its_digits(formula, truth, target, path):
    to_onnx(chain((1,), Step(formula)), path, optimize_for=target)
    x = np.linspace(-60, -2, 59)[:, None]
    np.testing.assert_allclose(run(path, x.astype("float32")), truth(x), rtol=1e-5)
