"""The forms that make real models fast, and that they compute the same."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from exporting import Step, assert_agrees, chain, export, normal, ops_in, trained
from keras_rectifiers_export import to_onnx
from zoo import encoder, token_ids

PIECES = {"ReduceMean", "Sqrt", "Reciprocal"}


def typed_layer_norm(x):
    centred = x - ops.mean(x, -1, keepdims=True)
    return centred * ops.rsqrt(ops.mean(ops.square(centred), -1, keepdims=True) + 1e-5) * 1.5 + 0.5


def typed_rms_norm(x):
    return (
        x
        * ops.rsqrt(ops.mean(ops.power(x, 2), -1, keepdims=True) + 1e-5)
        * np.arange(8.0, dtype="f")
    )


@pytest.mark.parametrize(
    "make",
    [
        layers.LayerNormalization,
        lambda: layers.LayerNormalization(center=False, scale=False, epsilon=0.1),
        lambda: layers.LayerNormalization(axis=(-2, -1)),
        lambda: layers.LayerNormalization(axis=2),
        lambda: Step(typed_layer_norm),
    ],
)
def test_layer_normalization_is_one_op(make, path):
    model = trained(chain((None, 3, 8), make()))
    found = export(model, path, normal(2, 4, 3, 8))
    assert found["LayerNormalization"] == 1 and not PIECES & set(found)
    assert_agrees(path, model, 50 + normal(1, 9, 3, 8), atol=1e-4)


@pytest.mark.parametrize("make", [layers.RMSNormalization, lambda: Step(typed_rms_norm)])
def test_rms_normalization_is_one_op_where_the_opset_has_it(make, path):
    model = trained(chain((None, 8), make()))
    assert export(model, path, normal(2, 4, 8), opset=23) == {"RMSNormalization": 1}
    assert export(model, path, normal(2, 4, 8)).total() == 6


@pytest.mark.parametrize("groups", [1, 2, -1])
def test_group_normalization(groups, path):
    model = trained(chain((None, None, 3), layers.Conv2D(8, 1), layers.GroupNormalization(groups)))
    found = export(model, path, normal(2, 5, 4, 3))
    assert not PIECES & set(found) and found["Transpose"] <= 2
    assert_agrees(path, model, normal(1, 2, 9, 3), atol=1e-4)


def test_attention_is_plain_products_with_one_mask(path):
    model = encoder(blocks=3, head=lambda x: x)
    found = export(model, path, token_ids(3, 9))
    assert not {"Einsum", "Gemm", "Shape", "Concat"} & set(found)
    assert found["Where"] == found["Gather"] == 1 and found["MatMul"] == 3 * 8 + 1
    assert_agrees(path, model, token_ids(4, 40) * np.int32([[1], [0], [1], [1]]))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True),
        lambda x: layers.MultiHeadAttention(2, 4, 6, output_shape=(2, 3))(x[:, :2], x),
        lambda x: layers.GroupQueryAttention(4, 4, 2)(x, x, use_causal_mask=True),
        lambda x: layers.EinsumDense("abc,cde->abed", (None, 2, 3), bias_axes="de")(x),
    ],
)
def test_other_attention(make, path):
    model = trained(keras.Model(x := keras.Input((None, 8)), make(x)))
    assert "Einsum" not in export(model, path, normal(2, 5, 8))
    assert_agrees(path, model, normal(3, 1, 8))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "head", [lambda x: x[:, 0], lambda x: x[:, -1], lambda x: x[:, 1:3], lambda x: x[:, -2:]]
)
def test_the_last_block_computes_only_the_positions_that_are_read(head, path):
    model = encoder(blocks=2, head=head)
    report = to_onnx(model, path)
    # Its query, scores, mixing, output, two norms and two feed-forward layers.
    assert report.rewrites["products and norms cut to what is read"] >= 4
    for length in (1, 2, 30):
        assert_agrees(path, model, token_ids(2, length))


def test_a_step_that_mixes_positions_is_not_cut(path):
    steps = [layers.Dense(4), layers.Softmax(axis=1), layers.Dense(4), lambda x: x[:, -1]]
    x = y = keras.Input((None, 3))
    for step in steps:
        y = step(y)
    model = trained(keras.Model(x, y))
    assert to_onnx(model, path).rewrites["products and norms cut to what is read"] == 1
    assert_agrees(path, model, normal(2, 7, 3))


def test_a_squeeze_and_excite_gate_of_dense_layers_stays_an_image(path):
    inputs = keras.Input((None, None, 3))
    x = layers.Conv2D(16, 3)(inputs)
    gate = layers.Dense(16, "sigmoid")(layers.Dense(4, "silu")(layers.GlobalAveragePooling2D()(x)))
    y = layers.Conv2D(4, 1)(x * layers.Reshape((1, 1, 16))(gate))
    found = export(trained(keras.Model(inputs, y)), path, normal(2, 6, 7, 3))
    assert (found["Conv"], found["Transpose"]) == (4, 2) and not {"MatMul", "Reshape"} & set(found)


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_input_scaling_folds_into_the_first_convolution_and_its_shift_stays(padding, path):
    steps = [
        layers.Rescaling(1 / 255),
        layers.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.1, 0.2, 0.3]),
    ]
    model = trained(chain((160, 160, 3), *steps, layers.Conv2D(8, 3, 2, padding)))
    found = export(model, path, np.random.uniform(0, 255, (1, 160, 160, 3)).astype("float32"))
    assert not {"Mul", "Div"} & set(found) and found["Add"] + found["Sub"] == 1
    assert ops_in(path)["Transpose"] == 1
