"""The passes that leave out part of a convolution's work, against `predict`."""

import keras
import numpy as np
import pytest
from keras import layers

from exporting import assert_agrees, chain, normal, ops_in, run, trained
from keras_rectifiers_export import to_onnx, verify

STRIDED = "convolutions cut to what a stride reads"
SIZES = [(1, 5, 8), (3, 7, 7), (2, 13, 4)]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("factors", "kernel", "padding"),
    [(2, 3, "same"), (2, 3, "valid"), (2, 2, "same"), ((3, 2), (5, 4), "same"), (4, 1, "valid")],
)
def test_upsampling_folds(factors, kernel, padding, path):
    steps = [layers.UpSampling2D(factors), layers.Conv2D(3, kernel, padding=padding)]
    model = trained(chain((None, None, 16), *steps, layers.BatchNormalization()))
    assert to_onnx(model, path).rewrites["upsamplings folded"] == 1
    assert "Resize" not in ops_in(path)
    for size in SIZES:
        assert_agrees(path, model, normal(*size, 16))


def unet(depth, filters, activation="relu"):
    def conv(x):
        return layers.Conv2D(filters, 3, padding="same", activation=activation)(x)

    image = keras.Input((None, None, depth))
    skip = conv(image)
    small = conv(layers.MaxPooling2D()(skip))
    joined = conv(layers.Concatenate()([skip, layers.UpSampling2D()(small)]))
    return keras.Model(image, layers.ReLU()(layers.Add()([conv(joined), joined])))


def test_upsampling_folds_across_a_skip_connection(path):
    model = trained(unet(3, 16))
    assert to_onnx(model, path).rewrites["upsamplings folded"] == 1
    assert not {"Concat", "Resize"} & set(ops_in(path))
    x = normal(2, 6, 10, 3)
    x[0, 0, 0, 0] = np.nan
    assert_agrees(path, model, x[1:])
    assert np.isfinite(run(path, x)[1]).all()


def stage(size, tail):
    image = keras.Input((size, size, 4))
    x = layers.Conv2D(8, 1)(image)
    inner = layers.Conv2D(4, 3, padding="same", activation="relu", name="inner")(x)
    x = layers.ReLU()(layers.Add()([x, layers.BatchNormalization()(layers.Conv2D(8, 1)(inner))]))
    return trained(keras.Model(image, tail(x)))


def two_strides(x):
    return layers.Add()([layers.Conv2D(3, 1, 2)(x), layers.Conv2D(3, 1, 2)(x)])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("tail", "count"),
    [
        (two_strides, 2),
        (layers.MaxPooling2D(1, (3, 2)), 2),
        (lambda x: [two_strides(x), layers.GlobalAveragePooling2D()(x)], 0),
        (lambda x: [two_strides(x), layers.Conv2D(3, 1, 3)(x)], 0),
        (layers.Conv2D(3, 3, 2), 0),
    ],
)
def test_only_the_pixels_that_a_stride_reads(tail, count, path):
    model = stage(None, tail)
    assert to_onnx(model, path).rewrites.get(STRIDED, 0) == count
    for size in SIZES:
        assert_agrees(path, model, normal(*size, 4))


def blames(model, path, layer):
    layer.bias.assign_add(np.eye(layer.filters)[0])
    return f"diverges is {layer.name!r}" in verify(model, path).failures[0]


def test_the_check_sees_through_a_stride(path):
    model = stage(7, two_strides)
    to_onnx(model, path)
    assert blames(model, path, model.get_layer("inner"))


def with_biases(model):
    for layer in model.layers:
        if isinstance(layer, layers.Conv2D):
            layer.bias.assign(0.1 * normal(layer.filters))
    return model


@pytest.mark.sweep
@pytest.mark.parametrize("activation", ["relu", "sigmoid", "gelu"])
def test_winograd_at_any_size_in_a_file_of_the_same_size(activation, path):
    model = with_biases(unet(64, 64, activation))
    assert to_onnx(model, path, optimize_for="throughput").rewrites["Winograd convolutions"] == 4
    assert "Conv" not in ops_in(path) and path.stat().st_size < 1.1 * 4 * model.count_params()
    for size in [(1, 2, 2), (3, 6, 14), (2, 16, 8)]:
        assert_agrees(path, model, normal(*size, 64))
    second = [layer for layer in model.layers if isinstance(layer, layers.Conv2D)][1]
    assert blames(model, path, second)


@pytest.mark.slow
def test_winograd_with_many_channels_and_no_padding(path):
    steps = [layers.Conv2D(512, 3), layers.PReLU("ones", shared_axes=[1, 2]), layers.Conv2D(64, 3)]
    model = with_biases(chain((15, 17, 256), *steps))
    steps[1].alpha.assign(normal(1, 1, 512))
    assert to_onnx(model, path, optimize_for="throughput").rewrites["Winograd convolutions"] == 2
    assert_agrees(path, model, normal(2, 15, 17, 256))


def test_winograd_is_not_the_default(path):
    assert (
        "Winograd convolutions"
        not in to_onnx(chain((16, 16, 64), layers.Conv2D(64, 3)), path).rewrites
    )
