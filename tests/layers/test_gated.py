import keras
import ml_dtypes
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
import reference
from backends import MODES, tensorflow_only, value_and_gradients
from reference import CONTRACT, GATED, ROWS, assert_meets_contract, evaluate, points, truth

X = np.random.default_rng(0).normal(0, 2, (3, 4, 6)).astype("float32")


def assert_gates(y, row, value, gate):
    expected = value * evaluate(row.value, gate)
    np.testing.assert_allclose(ops.convert_to_numpy(y), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", CONTRACT)
@pytest.mark.parametrize("name", GATED)
def test_values_and_gradients_meet_the_contract(name, dtype):
    layer = getattr(kr, name)(dtype=f"mixed_{dtype}" if dtype.endswith("16") else dtype)
    gate = points(dtype)
    activated, slope = truth(layer.gate, dtype)
    normal = (np.abs(gate.astype("float64")) >= np.finfo("float32").tiny) | (gate == 0)
    normal &= np.abs(activated) <= float(ml_dtypes.finfo(dtype).max)
    for mode in MODES:
        y, gradient = value_and_gradients(
            layer, np.stack([np.full_like(gate, -0.75), gate], axis=1), mode=mode
        )
        assert_meets_contract(y[:, 0], -0.75 * activated, dtype, gate)
        assert_meets_contract(gradient[:, 0], activated, dtype, gate)
        assert_meets_contract(gradient[normal, 1], -0.75 * slope[normal], dtype, gate[normal])


@pytest.mark.parametrize("name", GATED)
def test_halves_pairs_axes_and_order(name):
    make, row = getattr(kr, name), GATED[name]
    assert_gates(make()(X), row, X[..., :3], X[..., 3:])
    assert_gates(make(axis=1, gate_first=True)(X), row, X[:, 2:], X[:, :2])
    assert_gates(make()([X, -X]), row, X, -X)
    assert_gates(make(gate_first=True)((X, -X)), row, -X, X)


@pytest.mark.parametrize("name", ROWS)
def test_any_of_our_activations_can_gate(name):
    model = keras.Sequential([keras.Input((None, 6)), kr.Gated(name)])
    assert model.output_shape == (None, None, 3)
    assert_gates(model.predict_on_batch(X), ROWS[name], X[..., :3], X[..., 3:])


def test_a_sigmoid_gate_is_the_glu_of_keras():
    ours, theirs = (ops.convert_to_numpy(y) for y in (kr.Gated("sigmoid")(X), ops.glu(X)))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_training_reaches_the_activation():
    layer = kr.Gated(kr.TRec(1.0))
    assert_gates(layer(X, training=True), reference.jump(1), X[..., :3], X[..., 3:])
    assert_gates(layer(X), ROWS["relu"], X[..., :3], X[..., 3:])


@pytest.mark.parametrize("pair", [False, True])
def test_masks_pass_through(pair):
    inputs = keras.Input((4, 6))
    masked = layers.Masking()(inputs)
    gated = kr.ReGLU()([inputs, masked] if pair else masked)
    y = keras.Model(inputs, layers.GlobalAveragePooling1D()(gated))(X * np.c_[[1, 1, 0, 0]])
    value, gate = (X, X) if pair else (X[..., :3], X[..., 3:])
    expected = (value * np.maximum(gate, 0))[:, :2].mean(axis=1)
    np.testing.assert_allclose(ops.convert_to_numpy(y), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: kr.SwiGLU()(keras.Input((5,))), r"even size.*\(None, 5\)"),
        (lambda: kr.SwiGLU()(X[..., :5]), "even size"),
        (lambda: kr.SwiGLU(axis=3)(X), "axis=3"),
        (lambda: kr.GEGLU()([X, X[..., :1]]), "same shape"),
        (lambda: kr.GEGLU()([keras.Input((4,)), keras.Input((1,))]), "same shape"),
        (lambda: kr.ReGLU()([X, X, X]), "a pair"),
        (lambda: kr.Gated("mihs"), "The nearest are mish"),
        (lambda: kr.Gated("mish", axis=None), "axis=None"),
        (lambda: kr.SwiGLU(gate_first="yes"), "gate_first='yes'"),
    ],
)
def test_bad_arguments_and_shapes(use, message):
    with pytest.raises(ValueError, match=message):
        use()


def test_they_train_and_come_back_from_a_file(tmp_path):
    gates = [kr.SwiGLU(gate_first=True), kr.Gated(kr.PReLU(axis=-1)), kr.Gated("sigmoid")]
    steps = [step for gate in gates for step in (layers.Dense(8), gate)]
    model = keras.Sequential([keras.Input((4, 6)), *steps, layers.Dense(6)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    loss = model.fit(X, X, epochs=5, verbose=0).history["loss"]
    assert loss[-1] < loss[0] and (gates[1].get_weights()[0] != 0.25).any()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [type(layer) for layer in loaded.layers] == [type(layer) for layer in model.layers]
    np.testing.assert_array_equal(ops.convert_to_numpy(loaded(X)), ops.convert_to_numpy(model(X)))


@tensorflow_only
def test_a_pair_whose_lengths_turn_out_to_differ():
    import tensorflow as tf

    spec = tf.TensorSpec((None, None, 6))
    run = tf.function(lambda a, b: kr.SwiGLU()([a, b]), input_signature=[spec, spec])
    assert_gates(run(X, -X), ROWS["silu"], X, -X)
    for pair in ((X, X[:, :1]), (X[:1], X)):
        with pytest.raises(tf.errors.InvalidArgumentError):
            run(*pair)
