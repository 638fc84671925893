"""Conversions that users add, and stock rules for subclasses."""

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from keras import layers, ops

from backends import run_python
from exporting import Step, assert_agrees, chain, normal, ops_in, run, trained
from keras_rectifiers_export import ExportError, UsageError, to_onnx

X = normal(5, 4)


class Scaled(layers.Layer):
    """Its callback has no ONNX form."""

    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "random_normal")

    def call(self, x):
        return tf.ensure_shape(tf.numpy_function(np.abs, [x], x.dtype), x.shape) * self.gain


def scaled(op, layer, x):
    return op.Mul(op.Abs(x), layer.gain)


def model_of(layer):
    return trained(chain((4,), layers.Dense(4), layer, layers.Dense(2)))


def test_a_rule_for_a_layer_holds_for_that_call_alone(path):
    class Renamed(Scaled):
        pass

    model = model_of(Renamed())
    to_onnx(model, path, conversions={Scaled: scaled})
    assert_agrees(path, model, X)
    with pytest.raises(ExportError, match=r"no ONNX form.*`conversions=`"):
        to_onnx(model, path)


def test_a_rule_for_an_op_applies_in_a_loop_too(path):
    def bessel(op, node, x):
        """I0's series."""
        quarter, total = op.Mul(op.Mul(x, x), 0.25), 1.0
        for k in range(12, 0, -1):
            total = op.Add(op.Mul(op.Mul(quarter, 1 / k**2), total), 1.0)
        return total

    def twice(x):
        step = lambda _, y: tf.math.bessel_i0(ops.tanh(y))  # noqa: E731
        return ops.fori_loop(0, 2, step, x)

    to_onnx(chain((4,), Step(twice)), path, conversions={"BesselI0": bessel})
    expected = scipy.special.i0(np.tanh(scipy.special.i0(np.tanh(X))))
    np.testing.assert_allclose(run(path, X), expected, rtol=1e-5)


def test_nests_masks_and_a_rule_in_place_of_ours(path):
    class Pair(layers.Layer):
        def compute_mask(self, inputs, mask=None):
            return None

        def call(self, inputs, mask=None):
            a, b = inputs
            return {"sum": (a + b) * ops.cast(mask[0][..., None], "float32"), "gap": a - b}

    def pair(op, layer, inputs, mask):
        keep = op.Unsqueeze(op.cast(mask[0], "float32"), [2])
        return {"sum": op.Mul(op.Sum(*inputs), keep), "gap": op.Sub(*inputs)}

    x = keras.Input((3, 2))
    model = keras.Model(x, Pair()([layers.Masking()(x), ops.relu(x)]))
    to_onnx(model, path, conversions={Pair: pair, "Relu": lambda op, node, x: op.Clip(x, 0)})
    assert {"Sum", "Clip"} <= set(ops_in(path)) and "Relu" not in ops_in(path)
    assert_agrees(path, model, normal(2, 3, 2) * np.float32([[1], [0], [1]]))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda op, layer, x: op.Abs(x), "diverges is 'mine'.*Correct your conversion for Scaled"),
        (lambda op, layer, x: op.Concat(x, x, axis=1), "'mine'|conversions="),
        (lambda op, layer, x: 1 / 0, "for Scaled, in the layer 'mine', raised ZeroDivisionError"),
        (lambda op, layer, x: op.Nope(x), "in the layer 'mine', raised.*Nope"),
        (lambda op, x: x, "in the layer 'mine', raised TypeError"),
        (lambda op, layer, x: None, "in the layer 'mine', must return 1"),
        (lambda op, layer, x: op.Less(x, 0), "in the layer 'mine', gives bool for float32"),
    ],
)
def test_a_bad_rule_names_the_layer(rule, message, path):
    with pytest.raises(ExportError, match=message):
        to_onnx(model_of(Scaled(name="mine")), path, conversions={Scaled: rule})
    assert not path.exists()


@pytest.mark.parametrize("conversions", [[scaled], {Scaled: "Abs"}, {keras.Model: scaled}])
def test_bad_tables(conversions, path):
    with pytest.raises(UsageError, match="conversion"):
        to_onnx(chain((4,), layers.ReLU()), path, conversions=conversions)


MODULE = """
import keras, tensorflow as tf

@keras.saving.register_keras_serializable("mine")
class Same(keras.layers.Layer):
    def call(self, x):
        return tf.ensure_shape(tf.numpy_function(abs, [x], x.dtype), x.shape)

CONVERSIONS = {Same: lambda op, layer, x: op.Abs(x)}
"""


@pytest.mark.slow
def test_the_command_takes_them_from_a_module(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    namespace = {"__name__": "mine"}
    exec(MODULE, namespace)
    chain((4,), namespace["Same"]()).save(tmp_path / "m.keras")
    command = "-m keras_rectifiers_export export m.keras m.onnx --import mine.py"
    assert "Verified" in run_python(*command.split(), cwd=tmp_path)
    np.testing.assert_array_equal(run(tmp_path / "m.onnx", X), np.abs(X))


@pytest.mark.parametrize(
    ("base", "arguments", "op_type"),
    [
        (layers.LSTM, {"units": 3}, "LSTM"),
        (layers.LayerNormalization, {}, "LayerNormalization"),
        (layers.Conv1D, {"filters": 2, "kernel_size": 2, "dilation_rate": 2}, "Conv"),
    ],
)
def test_a_subclass_that_computes_the_same_gets_the_stock_rule(base, arguments, op_type, path):
    class Preset(base):
        def __init__(self):
            super().__init__(**arguments)

        def describe(self):
            return "mine"

    model = trained(chain((6, 4), Preset()))
    to_onnx(model, path)
    assert ops_in(path)[op_type] == 1 and "Loop" not in ops_in(path)
    assert_agrees(path, model, normal(2, 6, 4))


def test_one_that_overrides_a_helper_does_not(path):
    class Started(layers.LSTM):
        def get_initial_state(self, batch_size):
            return [state + 1 for state in super().get_initial_state(batch_size)]

    model = trained(chain((6, 4), Started(3)))
    to_onnx(model, path)
    assert_agrees(path, model, normal(2, 6, 4))
