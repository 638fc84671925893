from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
import reference
from backends import BACKEND, run_python
from blocks import FeedForward
from reference import ROWS

# Each release adds one file, with what is new in it. They stand for the models that users have
# saved, so none is ever made again. By a layer's name: its class, arguments and reference.
FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE_0_1 = {
    "relu": (kr.ReLU, {}, ROWS["relu"]),
    "leaky_relu": (kr.LeakyReLU, {"negative_slope": 0.2}, reference.leaky(0.2)),
    "rrelu": (kr.RReLU, {"lower": 0.1, "upper": 0.5, "seed": 7}, reference.leaky(0.3)),
    "trec": (kr.TRec, {"threshold": 0.5, "keep_threshold": True}, reference.jump(0.5)),
    "softplus": (kr.Softplus, {}, ROWS["softplus"]),
    "elu": (kr.ELU, {"alpha": 0.7}, reference.elu(0.7)),
    "silu": (kr.SiLU, {}, ROWS["silu"]),
    "dsilu": (kr.DSiLU, {}, ROWS["dsilu"]),
    "eswish": (kr.ESwish, {"beta": 1.0}, ROWS["silu"]),
    "flatten_t_swish": (
        kr.FlattenTSwish,
        {"threshold": -0.5},
        reference.Row(lambda x: max(x, 0) * reference.s(x) - 0.5, None),
    ),
    "gelu": (kr.GELU, {"approximate": "none"}, ROWS["gelu"]),
    "gelu_tanh": (kr.GELU, {"approximate": "tanh"}, ROWS["gelu_tanh"]),
    "gelu_sigmoid": (kr.GELU, {"approximate": "sigmoid"}, ROWS["gelu_sigmoid"]),
    # These four hold weights that differ from their initial values.
    "prelu": (kr.PReLU, {"axis": -1}, reference.leaky(0.4)),
    "swish": (kr.Swish, {"axis": None}, reference.swish(1.5)),
    "star_relu": (kr.StarReLU, {"axis": 1, "channels": 3}, reference.star(0.6, -0.1)),
    "jump_relu": (kr.JumpReLU, {"bandwidth": 0.01}, reference.jump(0.75)),
    "squared_relu": (kr.SquaredReLU, {}, ROWS["squared_relu"]),
    "mish": (kr.Mish, {}, ROWS["mish"]),
    "hard_swish": (kr.HardSwish, {}, ROWS["hard_swish"]),
}
RELEASE_0_2 = {
    "relu6": (kr.ReLU6, {}, ROWS["relu6"]),
    "selu": (kr.SELU, {}, ROWS["selu"]),
    "celu": (kr.CELU, {"alpha": 0.7}, reference.celu(0.7)),
    "xielu": (
        kr.XIELU,
        {"beta": 0.25, "axis": -1},
        reference.xielu(reference.softplus(1), 0.25 + reference.softplus(-2), 0.25),
    ),
    # These are given x and −x.
    "swiglu": (kr.SwiGLU, {"axis": 1}, reference.Row(lambda x: x * ROWS["silu"].value(-x), None)),
    "geglu": (
        kr.GEGLU,
        {"gate_first": True},
        reference.Row(lambda x: -x * ROWS["gelu"].value(x), None),
    ),
    "reglu": (kr.ReGLU, {"axis": -1}, reference.Row(lambda x: x * max(-x, 0), None)),
    "gated": (kr.Gated, {}, reference.Row(lambda x: x * reference.leaky(0.4).value(-x), None)),
}
STORED = {"every_layer.keras": RELEASE_0_1, "release_0_2.keras": RELEASE_0_2}
FUNCTIONS = [getattr(kr.functional, name) for name in ROWS if not name.startswith("gelu_")]


@pytest.mark.parametrize("file", STORED)
def test_a_stored_model_opens_whole(file):
    model = keras.saving.load_model(FIXTURES / file)
    x = np.linspace(-4, 4, 30, dtype="float32").reshape(10, 3)
    outputs = model.predict_on_batch(x)
    for name, (cls, arguments, row) in STORED[file].items():
        layer = model.get_layer(name)
        assert type(layer) is cls
        assert keras.saving.get_registered_name(cls) == f"keras_rectifiers>{cls.__name__}"
        assert arguments.items() <= layer.get_config().items()
        np.testing.assert_allclose(outputs[name], reference.evaluate(row.value, x), atol=1e-5)


def test_a_stored_swap_and_a_stored_shared_activation():
    model = keras.saving.load_model(FIXTURES / "release_0_2.keras")
    x = np.linspace(-4, 4, 30, dtype="float32").reshape(10, 3)
    outputs, block = model.predict_on_batch(x), model.get_layer("swapped")
    assert isinstance(block, FeedForward)
    gate, up, down = (layer.get_weights()[0] for layer in (block.gate, block.up, block.down))
    expected = (np.maximum(x @ gate, 0.6 * x @ gate) * (x @ up)) @ down
    np.testing.assert_allclose(outputs["swapped"], expected, atol=1e-5)
    assert model.get_layer("first").activation is model.get_layer("shared").activation
    np.testing.assert_allclose(outputs["shared"], np.maximum(x, 0.25 * x), atol=1e-6)


def test_stored_sparse_codes():
    model = keras.saving.load_model(FIXTURES / "release_0_3.keras")
    x = np.float32([[[1, 0.5], [2, 0.7], [2, 3]]])
    top, jump = map(ops.convert_to_numpy, model(x))
    np.testing.assert_array_equal(top, reference.top_k(x, 2, axis=1))
    np.testing.assert_array_equal(jump, x * (x > [1.5, 0.25]))
    assert float(ops.convert_to_numpy(sum(model.losses))) == pytest.approx(0.02 * 5)


def test_stored_mixtures_hinges_and_maxout():
    model = keras.saving.load_model(FIXTURES / "release_0_5.keras")
    x = np.linspace(-4, 4, 32, dtype="float32").reshape(8, 4)
    outputs = model.predict_on_batch(x)
    rows = {
        "convex": reference.mixture([0.75, 0.25], [ROWS["elu"], reference.leaky(0.4)]),
        "free": reference.mixture(
            [2, -0.5], [ROWS["gelu"], reference.Row(reference.mp.tanh, None)]
        ),
        "apl": reference.apl([0.5, -0.25, 0.125], [-1, 0.5, 2]),
    }
    for name, row in rows.items():
        expected = reference.evaluate(row.value, x)
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5)
    np.testing.assert_array_equal(outputs["maxout"], x[:, 3:])
    assert model.get_layer("free").shares.shape == (2, 4)


def test_a_stored_swap_that_drops_a_mask():
    model = keras.saving.load_model(FIXTURES / "release_0_2_unmasked.keras")
    rows = model.get_weights()[0][[1, 2, 0, 0]]
    expected = np.maximum(rows, 0.25 * rows).mean(axis=0)
    np.testing.assert_allclose(model.predict_on_batch(np.int32([[1, 2, 0, 0]]))[0], expected, 1e-5)


@pytest.mark.parametrize("name", [name for name in RELEASE_0_1 | RELEASE_0_2 if name != "gated"])
def test_a_config_round_trip_keeps_the_arguments(name):
    cls, arguments, _ = (RELEASE_0_1 | RELEASE_0_2)[name]
    config = cls(**arguments, name="site", dtype="mixed_float16").get_config()
    copy = cls.from_config(config)
    assert copy.get_config() == config
    assert (copy.name, copy.compute_dtype) == ("site", "float16")
    assert all(getattr(copy, key) == value for key, value in arguments.items())


def test_a_config_keeps_initializer_regularizer_and_constraint():
    layer = kr.StarReLU(0.5, "zeros", bias_regularizer="l2", scale_constraint="non_neg")
    copy = kr.StarReLU.from_config(layer.get_config())
    assert copy.get_weights() == [0.5, 0]
    assert isinstance(copy.bias.regularizer, keras.regularizers.L2)
    assert isinstance(copy.scale.constraint, keras.constraints.NonNeg)


def every_use():
    inputs = keras.Input((4, 3))
    outputs = [kr.functional.eswish(inputs, 1.5)]
    for make in [*(lambda n=n: kr.get(n) for n in ROWS), *(lambda f=f: f for f in FUNCTIONS)]:
        cell = layers.LSTM(1, activation=make(), return_sequences=True)
        steps = [layers.Dense(2, make()), layers.Conv1D(2, 1, activation=make())]
        outputs += [step(inputs) for step in (*steps, layers.Bidirectional(cell))]
    return keras.Model(inputs, layers.concatenate(outputs))


RELOAD = """
import gc, sys, keras, numpy, keras_rectifiers
# Keras knows objects by address as it loads, and among a hundred Bidirectionals can reuse one.
gc.disable()
model = keras.saving.load_model(sys.argv[1] + "/model.keras")
y = model(numpy.load(sys.argv[1] + "/x.npy"))
numpy.save(sys.argv[1] + "/y.npy", keras.ops.convert_to_numpy(y))
for layer in model.layers:
    layer = getattr(layer, "backward_layer", layer)
    if hasattr(layer, "activation"):
        print(layer.activation.__module__.split(".")[0])
"""


@pytest.mark.slow
def test_layers_and_functions_come_back_as_ours_inside_other_layers(tmp_path):
    model = every_use()
    x = np.random.normal(size=(2, 4, 3)).astype("float32")
    model(x)
    model.set_weights([np.abs(weight) * 0.9 for weight in model.get_weights()])
    expected = ops.convert_to_numpy(model(x))

    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    np.testing.assert_array_equal(ops.convert_to_numpy(clone(x)), expected)

    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", x)
    packages = run_python("-c", RELOAD, tmp_path).split()
    assert packages == ["keras_rectifiers"] * 3 * (len(ROWS) + len(FUNCTIONS))
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["rrelu", "prelu", "jump_relu"])
def test_a_recurrent_activation_trains(name):
    if name == "rrelu" and BACKEND == "jax":
        pytest.skip("Keras's RNN loop on JAX can't advance a seed, Dropout's or ours")
    activation = kr.get(name, **({"channels": 2} if name == "jump_relu" else {}))
    model = keras.Sequential(
        [keras.Input((4, 3)), layers.Bidirectional(layers.LSTM(2, activation))]
    )
    model.compile(keras.optimizers.Adam(0.02), "mse")
    x = np.random.normal(size=(64, 4, 3)).astype("float32")
    loss = model.fit(x, np.full((64, 4), 0.5, "float32"), epochs=5, verbose=0).history["loss"]
    assert loss[-1] < loss[0]
