"""SavedModels as sources: TensorFlow 1's, signatures, and inputs that Keras doesn't have."""

import shutil

import keras
import numpy as np
import onnxruntime
import pytest
import scipy.special
import tensorflow as tf
import tf_keras

from exporting import chain, normal, run
from keras_rectifiers_export import ExportError, UsageError, to_onnx, verify

v1 = tf.compat.v1
X = normal(3, 4)
ROWS = tf.TensorSpec((None, 4), name="x")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved"


def save(folder, function, *specs):
    module = tf.Module()
    module.run = tf.function(function, specs, autograph=False)
    tf.saved_model.save(module, str(folder), module.run.get_concrete_function())
    return folder


def as_in_tensorflow_1(folder, build, has_old_control_flow=True):
    """Saves what `build` makes of a placeholder, and gives its answer for X."""
    if has_old_control_flow:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder("float32", (None, 4))
            y = build(x)
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": y})
            return session.run(y, {x: X})
    finally:
        v1.enable_control_flow_v2()


def switched_off(x):
    is_training = v1.placeholder_with_default(False, ())
    scale = v1.Variable(normal(4), use_resource=False)

    def in_training():
        return tf.cond(x[0, 0] > 0, lambda: tf.nn.dropout(x, 0.5), lambda: x * scale)

    return tf.cond(tf.logical_not(is_training), lambda: x * scale + 1, in_training)


def keeping_all(x):
    keep = v1.placeholder_with_default(1.0, ())
    return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))


def asserting(x):
    with tf.control_dependencies([v1.assert_less(x, 1e30)]):
        return x + 1


OLD_GRAPHS = {
    "variables": lambda x: x @ v1.Variable(normal(4, 2), use_resource=False) + v1.Variable(2.0),
    "a flag for training": switched_off,
    "a rate of 0": lambda x: tf.nn.dropout(2 * x, v1.placeholder_with_default(0.0, ())),
    "keep_prob of 1": keeping_all,
    "an assertion": asserting,
}


@pytest.mark.parametrize("name", OLD_GRAPHS)
def test_a_graph_of_tensorflow_1(name, folder, path):
    expected = as_in_tensorflow_1(folder, OLD_GRAPHS[name])
    to_onnx(folder, path)
    np.testing.assert_allclose(run(path, X), expected, atol=1e-6)


def test_a_dropout_that_is_on_is_still_random(folder, path):
    as_in_tensorflow_1(folder, lambda x: tf.nn.dropout(x, v1.placeholder_with_default(0.1, ())))
    with pytest.raises(ExportError, match="random at inference"):
        to_onnx(folder, path)


@pytest.mark.parametrize(
    ("what", "build"),
    [
        (
            "loop",
            lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * x), (0, x))[1],
        ),
        ("branch", lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: -x, lambda: 2 * x)),
    ],
)
def test_its_control_flow_is_refused_with_advice_that_works(what, build, folder, path):
    as_in_tensorflow_1(folder, build)
    with pytest.raises(ExportError, match=f"a {what} in TensorFlow 1's form.*enable_control_flow"):
        to_onnx(folder, path)
    expected = as_in_tensorflow_1(path.with_name("again"), build, has_old_control_flow=False)
    to_onnx(path.with_name("again"), path)
    np.testing.assert_allclose(run(path, X), expected, atol=1e-6)


def test_one_of_several_signatures(folder, path):
    module = tf.Module()
    module.up, module.down = (tf.function(lambda x, n=n: {"y": x + n}, [ROWS]) for n in (1, -1))
    tf.saved_model.save(module, str(folder), {"encode": module.up, "decode": module.down})
    for name in (None, "recode"):
        with pytest.raises(UsageError, match=r"signatures 'decode', 'encode'.*signature="):
            to_onnx(folder, path, signature=name)
    to_onnx(folder, path, signature="decode")
    np.testing.assert_array_equal(run(path, X), X - 1)
    assert verify(folder, path, signature="decode").passed
    assert not verify(folder, path, signature="encode").passed

    plus_one = chain((4,), keras.layers.Rescaling(1, 1))
    assert verify(plus_one, folder, signature="encode").passed
    with pytest.raises(UsageError, match="Leave it out"):
        to_onnx(plus_one, path, signature="encode")


@pytest.mark.parametrize(
    "sample",
    [
        None,
        {"x": normal(300, 4), "a_heat": 0.7},
        ({"x": X, "a_heat": np.float32(t)} for t in (1, 2)),
    ],
    ids=["none", "arrays", "batches"],
)
def test_an_input_with_no_axes(sample, folder, path):
    save(
        folder, lambda x, a_heat: tf.nn.softmax(x / a_heat), ROWS, tf.TensorSpec((), name="a_heat")
    )
    report = to_onnx(folder, path, sample)
    assert not report.inconclusive and "a_heat [] float32" in str(report)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": X, "a_heat": np.array(3, "float32")})
    np.testing.assert_allclose(y, scipy.special.softmax(X / 3, 1), 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_it_goes_with_the_other_precisions(dtype, folder, path):
    kernel = normal(4, 16)
    save(folder, lambda x, a_gain: a_gain * (x @ kernel), ROWS, tf.TensorSpec((), name="a_gain"))
    to_onnx(folder, path, {"x": normal(600, 4), "a_gain": 2}, dtype=dtype)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": X, "a_gain": np.array(3, "float32")})
    np.testing.assert_allclose(y, 3 * X @ kernel, atol=0.3)


def test_a_model_whose_only_input_has_no_axes(folder, path):
    to_onnx(save(folder, lambda n: tf.range(n) * 2, tf.TensorSpec((), tf.int32, name="n")), path)
    assert run(path, np.array(3, "int32")).tolist() == [0, 2, 4]


def test_a_kernel_tells_the_channels_that_a_signature_leaves_open(folder, path):
    kernel, x = normal(3, 3, 3, 4), normal(2, 8, 8, 3)
    save(folder, lambda x: tf.nn.conv2d(x / 2, kernel, 1, "SAME"), tf.TensorSpec([None] * 4))
    assert to_onnx(folder, path).inputs[0].shape == ("batch", "height", "width", 3)
    np.testing.assert_allclose(run(path, x), tf.nn.conv2d(x / 2, kernel, 1, "SAME"), atol=1e-5)


def test_an_input_of_any_rank_needs_a_sample(folder, path):
    save(folder, lambda x: 2 * x, tf.TensorSpec(None, name="x"))
    with pytest.raises(UsageError, match="Give a sample"):
        to_onnx(folder, path)
    to_onnx(folder, path, X)
    np.testing.assert_array_equal(run(path, X), 2 * X)


def test_a_loop_over_ragged_rows_is_refused(folder, path):
    def per_row(x):
        return tf.map_fn(tf.square, tf.RaggedTensor.from_tensor(x, padding=0.0)).flat_values

    with pytest.raises(ExportError, match="ragged tensors"):
        to_onnx(save(folder, per_row, tf.TensorSpec((2, 5))), path)


def test_a_photos_bytes_are_refused_with_advice_that_works(folder, path):
    module = tf.Module()
    module.pixels = tf.function(
        lambda x: {"y": x[..., 0]}, [tf.TensorSpec((None, None, None, 3), "uint8")]
    )
    module.jpeg = tf.function(
        lambda data: module.pixels(tf.io.decode_jpeg(data[0], 3)[None]),
        [tf.TensorSpec(1, "string")],
    )
    tf.saved_model.save(module, str(folder), {"serving_default": module.jpeg, "raw": module.pixels})
    with pytest.raises(ExportError, match=r"^(?!.*text).*can't decode bytes.*another signature"):
        to_onnx(folder, path)
    to_onnx(folder, path, signature="raw")
    assert run(path, np.full((1, 2, 2, 3), 9, "uint8")).tolist() == [[[9, 9], [9, 9]]]


def test_missing_weights_are_refused_with_advice_that_works(folder, path):
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(2)])
    model.compile(tf_keras.optimizers.legacy.Adam(), "mse")
    model.train_on_batch(X, X[:, :2])
    model.save(folder)
    shutil.move(folder / "variables", path.with_name("left behind"))
    with pytest.raises(UsageError, match=r"^(?!.*device).*weights are missing"):
        to_onnx(folder, path)
    shutil.move(path.with_name("left behind"), folder / "variables")
    to_onnx(folder, path)
    np.testing.assert_allclose(run(path, X), model(X), atol=1e-6)
