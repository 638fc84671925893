"""Convolutions, pooling and resizing, at sizes that the export never saw."""

import contextlib
import itertools

import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from backends import skip_without_channels_first
from exporting import Step, around, assert_agrees, chain, convert, normal, ops_in, run, trained
from keras_rectifiers_export import to_onnx, verify

INTERPOLATIONS = [
    "bilinear",
    "nearest",
    "bicubic",
    "lanczos3",
    "lanczos5",
    "area",
    "gaussian",
    "mitchellcubic",
]


def side_by_side(steps, x, free):
    return trained(around(lambda x: [step(x) for step in steps], x, free=free))


def photos(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, "uint8")


@pytest.mark.parametrize("free", [(), (1, 2)])
@pytest.mark.parametrize("kind", ["MaxPooling2D", "AveragePooling2D"])
def test_pooling_with_any_stride(kind, free, path):
    options = itertools.product((1, 2, 3), (1, 2, 4), ("same", "valid"))
    model = side_by_side([getattr(layers, kind)(*o) for o in options], normal(1, 9, 10, 2), free)
    to_onnx(model, path)
    for size in [(9, 10), (11, 12), (4, 3)][: 3 if free else 1]:
        assert_agrees(path, model, normal(2, *size, 2) - 2)


@pytest.mark.sweep
@pytest.mark.parametrize("free", [(), (1, 2)])
@pytest.mark.parametrize("kind", ["Conv2D", "Conv2DTranspose", "SeparableConv2D"])
def test_convolutions_with_any_stride_and_dilation(kind, free, path):
    make = getattr(layers, kind)
    options = itertools.product((1, 2, 3), (1, 2, 4), ("same", "valid"))
    steps = [make(2, *o) for o in options]
    # TensorFlow can dilate a transposed convolution only on processors where it uses oneDNN.
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        make(2, 2, dilation_rate=2)(normal(1, 9, 10, 2))
        steps += [make(2, k, padding=p, dilation_rate=2) for k in (2, 3) for p in ("same", "valid")]
    if kind == "Conv2DTranspose":
        steps += [make(2, 3, 3, p, output_padding=n) for p in ("same", "valid") for n in (0, 2)]
    model = side_by_side(steps, normal(1, 9, 10, 2), free)
    convert(model, path)
    for size in [(9, 10), (11, 12), (6, 5)][: 3 if free else 1]:
        assert_agrees(path, model, normal(2, *size, 2))


def test_the_same_as_bare_ops(path):
    kernel = normal(3, 2, 2, 2)
    steps = [
        lambda x: ops.conv(x, kernel, padding="same", dilation_rate=(2, 3)),
        lambda x: ops.depthwise_conv(x, kernel, dilation_rate=2),
        lambda x: ops.conv_transpose(x, kernel, 4, "same"),
        lambda x: ops.conv_transpose(x, kernel, 3, "valid"),
        lambda x: tf.nn.local_response_normalization(x, 1),
        lambda x: tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 4, 1], [1, 2, 1, 1], "SAME"),
        lambda x: tf.nn.conv2d(x, kernel, 2, [[0, 0], [1, 2], [0, 3], [0, 0]]),
    ]
    model = side_by_side(list(map(Step, steps)), normal(1, 9, 10, 2), (1, 2))
    to_onnx(model, path)
    assert_agrees(path, model, normal(2, 11, 8, 2))


@pytest.mark.parametrize("rank", [1, 2])
def test_channels_first_layers(rank, path):
    skip_without_channels_first()
    first = {"data_format": "channels_first"}
    steps = [getattr(layers, f"{k}Conv{rank}D")(4, 3, **first) for k in ("", "Separable")]
    steps += [getattr(layers, f"DepthwiseConv{rank}D")(3, depth_multiplier=2, **first)]
    steps += [getattr(layers, f"{k}Pooling{rank}D")(2, **first) for k in ("Max", "Average")]
    x = normal(2, 3, *[8] * rank)
    model = side_by_side(steps, x, ())
    to_onnx(model, path)
    assert_agrees(path, model, x)


@pytest.mark.sweep
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_resizing_from_any_size(interpolation, antialias, path):
    resize = Step(lambda x: tf.image.resize(x, (24, 17), interpolation, antialias=antialias))
    if interpolation in INTERPOLATIONS[:5]:
        resize = layers.Resizing(24, 17, interpolation, antialias=antialias)
    model = chain((None, None, 3), resize, dtype="uint8")
    to_onnx(model, path)
    for size in ((1, 2), (24, 17), (48, 51), (1080, 1917)):
        assert_agrees(path, model, photos(1, *size, 3))


@pytest.mark.parametrize("fit", ["crop_to_aspect_ratio", "pad_to_aspect_ratio"])
def test_resizing_to_an_aspect_ratio(fit, path):
    model = chain((None, None, 1), layers.Resizing(8, 12, fill_value=3.0, **{fit: True}))
    to_onnx(model, path)
    for size in ((5, 40), (41, 5), (16, 24)):
        assert_agrees(path, model, normal(2, *size, 1))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_up_sampling(interpolation, path):
    steps = [layers.UpSampling2D(size, interpolation=interpolation) for size in ((2, 4), (3, 1))]
    model = side_by_side(steps, normal(1, 5, 5, 2), ())
    to_onnx(model, path)
    assert ops_in(path)["Resize"] == {"nearest": 2, "bilinear": 1, "bicubic": 0}[interpolation]
    assert_agrees(path, model, normal(2, 5, 5, 2))


def test_a_centre_crop_enlarges_a_small_image(path):
    model = chain((None, None, 1), layers.CenterCrop(6, 6))
    to_onnx(model, path)
    for size in ((5, 7), (6, 6), (9, 2), (11, 14)):
        assert_agrees(path, model, normal(1, *size, 1))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("mode", ["constant", "nearest", "wrap", "reflect"])
def test_warps_that_leave_the_image(mode, interpolation, path):
    inputs = normal(3, 6, 7, 2), normal(3, 8) * np.float32([2, 2, 9, 2, 2, 9, 0.01, 0.01])
    warp = Step(lambda x, t: ops.image.affine_transform(x, t, interpolation, mode, 0.5))
    model = around(warp, *inputs)
    to_onnx(model, path)
    assert_agrees(path, model, *inputs, atol=2e-5)


def test_colour_spaces_on_greys_and_ties(path):
    x = np.float32(list(itertools.product((0, 0.5, 1), repeat=3))).reshape(1, 3, 9, 3)
    model = around(lambda x: [ops.image.rgb_to_hsv(x), ops.image.hsv_to_rgb(x)], x)
    to_onnx(model, path)
    assert_agrees(path, model, x)


@pytest.mark.parametrize("names", [True, ["x", "y"], "x"])
def test_a_file_with_its_channels_first(names, path):
    model = trained(chain((None, 6, 3), layers.Conv2D(4, 3, activation="relu", name="y")))
    x = normal(2, 5, 6, 3)
    report = to_onnx(model, path, x, channels_first=names)
    assert str(report.inputs[0]) == "x [batch, 3, height, 6] float32"
    y, both = run(path, x.transpose(0, 3, 1, 2).copy()), names != "x"
    np.testing.assert_allclose(y.transpose(0, 2, 3, 1) if both else y, model(x), atol=1e-5)
    assert ops_in(path)["Transpose"] == (not both)
    assert verify(model, path).passed and verify(model, path, channels_first=names).passed
