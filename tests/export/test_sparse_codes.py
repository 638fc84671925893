"""A product after a sparse code reads only the active units' rows, and gives the same."""

import json

import keras
import numpy as np
import onnxruntime
import pytest
from keras import layers, ops

import keras_rectifiers as kr
import reference
from exporting import assert_agrees, chain, normal, ops_in, run
from keras_rectifiers_export import to_onnx

UNITS, WIDTH = 8192, 256
REWRITE = "sparse codes read by their active units"
CODES = {
    "top_k": (lambda: kr.TopK(16), lambda x: reference.top_k(x, 16)),
    "jump_relu": (lambda: kr.JumpReLU(2.75), lambda x: x * (x > 2.75)),
    "trec": (lambda: kr.TRec(2.75, keep_threshold=True), lambda x: x * (x > 2.75)),
}


def decoder(name, *leading):
    return chain((*leading, UNITS), CODES[name][0](), layers.Dense(WIDTH, bias_initializer="ones"))


def assert_decodes(path, model, name, x):
    kernel, bias = model.layers[-1].get_weights()
    expected = CODES[name][1](x.astype("float64")) @ kernel + bias
    np.testing.assert_allclose(run(path, x), expected, atol=2e-5)


def rows_multiplied(path, x):
    """How many rows of the batch meet the whole kernel, by onnxruntime's own profile."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(path)
    session = onnxruntime.InferenceSession(path, options)
    session.run(None, {"x": x})
    with open(session.end_profiling()) as file:
        events = [event.get("args", {}) for event in json.load(file)]
    products = [event for event in events if event.get("op_name") in ("MatMul", "Gemm")]
    shapes = [event["input_type_shape"][0]["float"] for event in products]
    return sum(shape[0] for shape in shapes if shape[-1] == UNITS)


@pytest.mark.parametrize("name", CODES)
def test_each_batch_takes_its_own_way(name, path):
    model = decoder(name)
    assert to_onnx(model, path).rewrites[REWRITE] == 1
    few, ties = normal(64, UNITS), normal(5, UNITS).round()
    one_dense_row = np.concatenate([few[:3], few[3:4] + 3])
    for x in (few, few[:1], few[:0], ties, few * 0, few[:4] + 3, one_dense_row):
        assert_decodes(path, model, name, x)
    assert rows_multiplied(path, few) == rows_multiplied(path, few[:1]) == 0
    assert rows_multiplied(path, one_dense_row) == (0 if name == "top_k" else 4)
    many = np.tile(few, (33, 1))
    assert rows_multiplied(path, many) == len(many)
    np.testing.assert_allclose(run(path, many)[-64:], run(path, few), atol=2e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CODES)
def test_nan_and_infinity_in_a_sequence(name, path):
    model = decoder(name, None)
    assert to_onnx(model, path).rewrites[REWRITE] == 1
    x = normal(2, 3, UNITS)
    assert_decodes(path, model, name, x)
    assert_decodes(path, model, name, x[:, :0])
    x[0, 1, 5000], x[1, 0, 7], x[1, 2, 9] = np.nan, np.inf, -np.inf
    assert_agrees(path, model, x)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CODES)
def test_a_masked_sequence(name, path):
    steps = [layers.Masking(), *decoder(name).layers, layers.GlobalAveragePooling1D()]
    model, x = chain((None, UNITS), *steps), normal(2, 3, UNITS)
    x[1, 1:] = 0
    assert to_onnx(model, path, x).rewrites[REWRITE] == 1
    assert rows_multiplied(path, x) == 0
    assert_agrees(path, model, x)


class Transposed(layers.Layer):
    def __init__(self, dense):
        super().__init__()
        self.dense = dense

    def call(self, code):
        return ops.matmul(code, ops.transpose(self.dense.kernel))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["top_k", "jump_relu"])
@pytest.mark.parametrize(("dtype", "atol"), [(None, 1e-5), ("float16", 0.003), ("int8", 0.03)])
def test_a_tied_decoder_gets_the_code_that_keras_has(dtype, atol, name, path):
    encoder = layers.Dense(UNITS, kernel_initializer=keras.initializers.RandomNormal(0, 1 / 16))
    model, x = chain((WIDTH,), encoder, CODES[name][0](), Transposed(encoder)), normal(256, WIDTH)
    assert to_onnx(model, path, x, dtype=dtype).rewrites[REWRITE] == 1
    kernel = model.get_weights()[0].astype("float64")
    expected = CODES[name][1](x @ kernel) @ kernel.T
    np.testing.assert_allclose(run(path, x), expected, atol=atol * np.abs(expected).max())


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["top_k", "jump_relu"])
@pytest.mark.parametrize(("dtype", "size"), [("int8", 1), ("float16", 2)])
def test_narrow_weights_are_stored_once(dtype, size, name, path):
    model = decoder(name)
    x = normal(64, UNITS).astype("float16").astype("float32")
    assert to_onnx(model, path, x, dtype=dtype).rewrites[REWRITE] == 1
    assert path.stat().st_size < 1.1 * size * UNITS * WIDTH
    for batch in (x, np.concatenate([x[:3], x[3:4] + 1])):
        assert_agrees(path, model, batch, atol=0.03 if dtype == "int8" else 0.003)


def test_portable_keeps_the_plain_product(path):
    model = decoder("jump_relu")
    assert REWRITE not in to_onnx(model, path, optimize_for="portable").rewrites
    assert not {"If", "Gather"} & set(ops_in(path))
    assert_decodes(path, model, "jump_relu", normal(3, UNITS))


def test_an_infinite_weight_meets_the_zeros_too(path):
    model = decoder("top_k")
    model.layers[-1].kernel.assign(np.where(normal(UNITS, WIDTH) > 4.5, np.inf, 0.01))
    assert REWRITE not in to_onnx(model, path).rewrites
    assert_agrees(path, model, normal(3, UNITS))


def test_top_k_alone_ranks_nan_first(path):
    to_onnx(chain((6,), kr.TopK(2)), path)
    x = np.float32([[1, 5, 4, np.nan, 3, 2], [np.inf, 1, 2, 3, np.nan, np.nan]])
    np.testing.assert_array_equal(
        run(path, x), [[0, 5, 0, np.nan, 0, 0], [np.inf, 0, 0, 0, np.nan, 0]]
    )
