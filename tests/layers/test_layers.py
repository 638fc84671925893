import inspect

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
from reference import ROWS, evaluate

X = np.random.default_rng(0).normal(0, 2, (4, 3, 5)).astype("float32")


def assert_is(name, y, x, rtol=1e-6):
    y = ops.convert_to_numpy(y).astype("float64")
    np.testing.assert_allclose(y, evaluate(ROWS[name].value, x), rtol=rtol, atol=5e-6)


@pytest.mark.parametrize("name", ROWS)
class TestEveryActivation:
    def test_any_rank(self, name):
        for x in (X[0, 0], X, X.reshape(2, 2, 3, 1, 5)):
            assert_is(name, kr.get(name)(x), x)

    def test_dynamic_shapes(self, name):
        model = keras.Sequential([keras.Input((None, 5)), kr.get(name)])
        assert model.output_shape == (None, None, 5)
        for x in (X, X[:1, :2]):
            assert_is(name, model.predict_on_batch(x), x)

    def test_masks_pass_through(self, name):
        x = X * np.float32([1, 1, 0])[:, None]
        steps = [layers.Masking(), kr.get(name), layers.GlobalAveragePooling1D()]
        y = keras.Sequential([keras.Input((3, 5)), *steps])(x)
        expected = evaluate(ROWS[name].value, x[:, :2]).mean(axis=1)
        np.testing.assert_allclose(ops.convert_to_numpy(y), expected, atol=1e-5)

    @pytest.mark.parametrize("policy", ["float64", "mixed_float16", "mixed_bfloat16"])
    def test_the_output_has_the_compute_dtype(self, name, policy):
        for training in (False, True):
            y = kr.get(name, dtype=policy)(X, training=training)
            assert keras.backend.standardize_dtype(y.dtype) == policy.removeprefix("mixed_")

    def test_integers_are_not_truncated(self, name):
        x = np.arange(-3, 4, dtype="int32")
        assert_is(name, kr.get(name)(x), x)

    def test_the_function_has_the_defaults_of_the_layer(self, name):
        stem, _, form = name.partition("_") if name.startswith("gelu") else (name, "", "")
        function, options = getattr(kr.functional, stem), {"approximate": form} if form else {}
        assert_is(name, function(X, **options), X)
        assert_is(name, function(np.arange(-3, 4), **options), np.arange(-3, 4))
        inputs = keras.Input((3, 5))
        assert_is(name, keras.Model(inputs, function(inputs, **options))(X), X)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), "0.5", None, True])
@pytest.mark.parametrize(
    ("layer", "argument"),
    [
        (kr.LeakyReLU, "negative_slope"),
        (kr.RReLU, "lower"),
        (kr.RReLU, "upper"),
        (kr.TRec, "threshold"),
        (kr.ELU, "alpha"),
        (kr.ESwish, "beta"),
        (kr.FlattenTSwish, "threshold"),
        (kr.JumpReLU, "bandwidth"),
        (kr.CELU, "alpha"),
        (kr.XIELU, "beta"),
    ],
)
def test_a_bad_number_is_refused_with_its_value(layer, argument, bad):
    with pytest.raises(ValueError, match=f"{argument}={bad!r}"):
        layer(**{argument: bad})
    assert argument in inspect.signature(layer.function).parameters
    with pytest.raises(ValueError, match=f"{argument}={bad!r}"):
        layer.function(X, **{argument: bad})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kr.RReLU(0.4, 0.2), "lower=0.4, upper=0.2"),
        (lambda: kr.RReLU(-0.1, 0.2), "lower=-0.1"),
        (lambda: kr.RReLU(3, 8), "pass lower=1/8, upper=1/3"),
        (lambda: kr.RReLU(seed=1.5), "seed=1.5"),
        (lambda: kr.TRec(keep_threshold="no"), "keep_threshold='no'"),
        (lambda: kr.GELU("fast"), "approximate='fast'"),
        (lambda: kr.SiLU(dtype="int32"), "dtype='int32'"),
        (lambda: kr.PReLU(float("nan")), "alpha_initializer=nan"),
        (lambda: kr.PReLU(channels=4), "needs an `axis`"),
        (lambda: kr.JumpReLU(0.0), "threshold_initializer=0.0"),
        (lambda: kr.CELU(0), "alpha=0"),
        (lambda: kr.XIELU(0.9), "beta must be lower"),
        (lambda: kr.get("eswich"), "The nearest are eswish"),
        (lambda: kr.get(None), "must be a string"),
    ],
)
def test_other_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_names_ignore_case_hyphens_and_underscores():
    assert type(kr.get("Flatten-T_Swish")) is kr.FlattenTSwish
    assert kr.get("E-Swish", beta=1.5).beta == 1.5
    assert kr.get("GELUTanh").approximate == "tanh"


def test_gelu_takes_the_booleans_of_keras():
    assert (kr.GELU(True).approximate, kr.GELU(False).approximate) == ("tanh", "none")
