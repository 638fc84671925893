"""Mixture, APL and Maxout in a file."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_rectifiers as kr
import reference
from exporting import chain, cnn, export, mlp, normal, ops_in, run, trained
from keras_rectifiers_export import to_onnx, to_saved_model
from reference import assert_meets_contract, points, truth

TARGETS = ["cpu", "portable"]
PARTS = ["relu", "elu", "gelu"]
LAYERS = {
    "mixture": lambda: kr.Mixture(PARTS),
    "mixture per channel": lambda: kr.Mixture(["tanh", kr.PReLU(axis=-1)], axis=-1, convex=False),
    "apl": kr.APL,
    "maxout": kr.Maxout,
}


def by_keras(model, path):
    model(np.zeros((1, *model.input_shape[1:]), "float32"))
    model.export(str(path), format="onnx", verbose=False)


WRITERS = {
    "cpu": to_onnx,
    "portable": lambda model, path: to_onnx(model, path, optimize_for="portable"),
    "keras": by_keras,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_they_meet_the_contract(writer, path):
    x = keras.Input((1,))
    mixture, apl, a, b = kr.Mixture(PARTS), kr.APL(channels=1), [0.25, -0.5], [-1.5, 2.0]
    mixture.set_weights([np.log([0.5, 0.125, 0.375])])
    apl.set_weights([np.reshape(a, (2, 1)), np.reshape(b, (2, 1))])
    model = keras.Model(x, [mixture(x), apl(x), kr.Maxout()(layers.concatenate([x, -x]))])
    WRITERS[writer](model, path)
    x = points("float32")
    expected = [
        np.dot([0.5, 0.125, 0.375], [truth(name, "float32")[0] for name in PARTS]),
        reference.evaluate(reference.apl(a, b).value, x),
        np.abs(x),
    ]
    for found, wanted in zip(run(path, x[:, None]), expected, strict=True):
        assert_meets_contract(found[:, 0], wanted, "float32", x)


@pytest.mark.parametrize("writer", WRITERS)
def test_sparse_and_gated_layers_and_nan_in_maxout(writer, path):
    x = keras.Input((4,))
    WRITERS[writer](keras.Model(x, [kr.TopK(2)(x), kr.ReGLU()(x), kr.Maxout()(x)]), path)
    top, gated, _ = run(path, np.float32([[3, 2, -1, 2]]))
    np.testing.assert_array_equal(top, [[3, 2, 0, 0]])
    np.testing.assert_array_equal(gated, [[0, 4]])
    assert np.isnan(run(path, np.float32([[np.nan, 1, 1, np.nan]]))[2]).all()


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", LAYERS)
def test_in_an_mlp_and_between_convolutions(name, target, path):
    export(mlp(LAYERS[name]()), path, normal(5, 6), optimize_for=target)
    ops = export(cnn(LAYERS[name]()), path, normal(2, 8, 8, 3), optimize_for=target)
    assert ops["Transpose"] == 2 and not {"Where", "Softmax", "ReduceMax"} & set(ops)


def test_a_negligible_share_still_counts(path):
    model = chain((1,), kr.Mixture(["tanh", "squared_relu"]))
    model.set_weights([np.float32([0, -40])])
    to_onnx(model, path)
    np.testing.assert_allclose(run(path, np.float32([[1e10]])), 1 + np.exp(-40) * 1e20, rtol=1e-5)


def test_maxout_over_masked_steps(path):
    model = chain((None, 1), layers.Masking(), kr.Maxout(axis=1), layers.GlobalAveragePooling1D())
    x = np.float32([-3, -2, -1, 0, 0, 0]).reshape(1, 6, 1)
    to_onnx(model, path, x)
    np.testing.assert_array_equal(run(path, x), [[-1.5]])


def test_together_in_a_saved_model_and_in_narrow_types(tmp_path, path):
    import tensorflow as tf

    steps = [step for make in LAYERS.values() for step in (layers.Dense(64), make())]
    model, x = trained(chain((64,), *steps, kr.Mixture([kr.RReLU(), "silu"]))), normal(999, 64)
    to_saved_model(model, tmp_path / "saved", x)
    loaded = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(loaded.serve(x), model(x), atol=1e-4)
    export(model, path, x, 0.01, dtype="float16")
    export(model, path, x, 0.05, dtype="int8")
    assert "MatMulInteger" in ops_in(path)
