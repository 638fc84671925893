"""What we take from Keras's private names still means what we think it does."""

import ast
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
import keras_rectifiers_export
from backends import tensorflow_only
from keras_rectifiers import keras_private as private
from keras_rectifiers.tools.copying import copy_of

X = np.float32([[1, -2]])


class Own(layers.Layer):
    def __init__(self):
        super().__init__()
        self.inner, self.number = layers.ReLU(), 3

    def call(self, x):
        self.add_loss(ops.sum(x))
        return self.inner(x)


def test_own_attributes_are_told_from_bookkeeping():
    layer = Own()
    layer(X)
    assert private.attributes(layer) == {"inner": layer.inner, "number": 3}


def test_only_the_twin_of_a_sequential_is_left_out():
    model = keras.Sequential([keras.Input((2,)), layers.ReLU()])
    kept = private.without_twin(model).values()
    assert kept and not any(isinstance(value, keras.Function) for value in kept)


def test_the_mask_of_a_tensor():
    y = layers.Masking()(np.float32([[[1], [0]]]))
    np.testing.assert_array_equal(ops.convert_to_numpy(private.mask_of(y)), [[True, False]])


def test_the_direction_of_a_metric():
    metrics = keras.metrics.BinaryAccuracy(), keras.metrics.MeanSquaredError()
    assert list(map(private.direction_of, metrics)) == ["up", "down"]


def test_a_built_layer_takes_a_new_sublayer_and_locks_again():
    layer, new = Own(), kr.PReLU()
    layer(X)
    with private.replacing(layer, layer.inner):
        layer.inner = new
    assert len(layer.weights) == 1
    with pytest.raises(ValueError, match="already built"):
        layer.more = layers.ELU()


def test_an_op_turns_into_a_layer_of_its_graph():
    x = keras.Input((2,))
    model = keras.Model(x, ops.relu(x))
    private.turn_into(model.operations[-1], kr.PReLU(0.5), model)
    assert len(model.weights) == 1
    np.testing.assert_array_equal(model.predict(X, verbose=0), [[1, -1]])


def test_losses_outlast_a_call():
    layer = Own()
    layer(X)
    with keras.StatelessScope(), private.keeping_losses():
        layer(2 * X)
    assert list(map(float, layer.losses)) == [-1]
    layer(2 * X)
    assert list(map(float, layer.losses)) == [-2]


def test_a_copy_knows_nothing_by_the_ids_of_the_original():
    x, dense = keras.Input((2,)), layers.Dense(2)
    model = keras.Model(x, ops.relu(dense(dense(Own()(x)))))
    model.compile("adam", "mse")
    model.fit(X, X, validation_data=(X, X), verbose=0)
    model.predict(X, verbose=0)
    copy = copy_of(model)
    ids = {str(id(item)) for item in (*model.operations, *model.variables)}
    for item in copy.operations, [copy], [getattr(x, "_tracker", x) for x in copy.layers]:
        assert not any(number in repr(vars(part)) for part in item for number in ids)
    assert copy.predict_function is copy.train_function is copy.test_function is None
    assert len(copy.get_config()["layers"]) == len(model.get_config()["layers"])


def test_a_fresh_optimizer_keeps_its_schedule():
    inner = keras.optimizers.SGD(lambda: 0.25, momentum=0.5)
    fresh = private.fresh_optimizer(keras.optimizers.LossScaleOptimizer(inner, 4.0, 7))
    assert (fresh.initial_scale, fresh.dynamic_growth_steps) == (4, 7)
    assert (fresh.inner_optimizer.learning_rate, fresh.inner_optimizer.momentum) == (0.25, 0.5)


@tensorflow_only
def test_the_names_in_keras_2():
    import tf_keras

    inputs, lstm = {"x": tf_keras.Input((3, 2))}, tf_keras.layers.LSTM(2)
    model = tf_keras.Model(inputs, lstm(inputs["x"]))
    assert private.keras2_inputs(model).keys() == {"x"}
    assert getattr(lstm, private.KERAS2_CUDNN_FLAG) is True
    private.keras2_policy_setter(lstm)("mixed_float16")
    assert lstm.compute_dtype == "float16"


@tensorflow_only
def test_a_stateful_layer_takes_other_states_for_a_while():
    layer = layers.SimpleRNN(2, stateful=True)
    layer(np.zeros((4, 1, 2), "float32"))
    own, other = layer.states, [keras.Variable(np.zeros((1, 2), "float32"))]
    with private.with_states(layer, other):
        y = layer(X[None])
    np.testing.assert_array_equal(other[0], y)
    assert layer.states is own and not np.any(own[0].numpy())


def private_names_in(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (getattr(node, "module", None) or "", *(name.name for name in node.names))


def test_no_other_module_uses_a_private_name():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    model.compile("adam", "mse")
    examples = (model, *model.layers, model.optimizer, model.outputs[0], keras.metrics.AUC())
    names = {name for item in examples for name in dir(item) if name[0] == "_" != name[1]}
    names |= {"_keras_mask", "_inbound_nodes", "mock", "unittest.mock"}
    names -= {"_jit_compile"}  # TensorFlow's functions have one too.
    packages = (kr, keras_rectifiers_export)
    files = [file for package in packages for file in Path(package.__file__).parent.rglob("*.py")]
    found = {
        (file.name, name)
        for file in files
        for name in private_names_in(file)
        if name in names or name.startswith("keras.src")
    }
    assert {file for file, _ in found} == {"keras_private.py"}, found
