"""Rounding excuses only so much, and the report says when it has excused what anyone could see."""

import math

import keras
import numpy as np
import pytest
from keras import layers, ops

from exporting import Step, assert_agrees, chain, normal
from keras_rectifiers_export import to_onnx, verify
from keras_rectifiers_export.lower import small_values

TAIL = np.linspace(-22, -14, 6, dtype="float32")[:, None].repeat(4, 1)
AFTER_A_SIGMOID = {
    "a product": lambda p: ops.log(p @ np.full((4, 1), 0.25, "float32")),
    "a pooling": lambda p: ops.log(ops.average_pool(p[..., None], 2)),
    "a square": lambda p: ops.log(p * p + 1e-30),
    "a norm": lambda p: ops.normalize(p * np.float32([1, 2, 3, 4]), epsilon=1e-20),
    "a loop": lambda p: ops.log(ops.fori_loop(0, 2, lambda _, y: y + y, p)),
}


@pytest.mark.parametrize("name", AFTER_A_SIGMOID)
def test_small_values_keep_their_digits_on_the_way_to_a_logarithm(name, path):
    model = chain((4,), layers.Activation("sigmoid"), Step(AFTER_A_SIGMOID[name]))
    to_onnx(model, path)
    assert_agrees(path, model, TAIL + normal(6, 4))


@pytest.mark.parametrize("sample", [TAIL, TAIL[-1:]], ids=["infinite", "finite"])
def test_the_check_does_not_share_the_conversions_analysis(sample, path, monkeypatch):
    model = chain((4,), layers.Activation("sigmoid"), Step(AFTER_A_SIGMOID["a product"]))
    monkeypatch.setattr(small_values, "magnified", lambda graph: set())
    with pytest.raises(Exception, match="sample of") as caught:
        to_onnx(model, path, sample)
    assert math.isfinite(float(str(caught.value).split("where ")[1].split()[0]))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_or_an_infinity_on_one_side_is_never_excused(value, path):
    def marked(fill):
        return chain((3,), Step(lambda x: ops.where(x > 2, fill, x)))

    for ours, theirs in ((value, 2.0), (2.0, value)):
        to_onnx(marked(theirs), path)
        assert not verify(marked(ours), path).passed


def test_an_unstable_network_is_inconclusive(path):
    rnn = layers.SimpleRNN(32, recurrent_initializer=keras.initializers.Orthogonal(3.0))
    report = to_onnx(chain((100, 2), rnn, layers.Dense(3)), path)
    assert report.max_scaled_error > 0.01
    assert report.inconclusive and "too unstable" in str(report) and "Verified" not in str(report)


def test_a_loop_that_never_ends_on_generated_inputs_is_left_out(path):
    def halved(x):
        return ops.while_loop(lambda y: ops.any(y != 0), lambda y: (y // 2,), (x,))[0] + x

    report = to_onnx(chain((2,), Step(halved), dtype="int32"), path)
    assert report.passed and "negative integers" not in report.cases
