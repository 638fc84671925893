"""The file stands for `predict`, in any process."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_rectifiers as kr
from backends import run_python
from exporting import Step, chain, mlp, normal, run
from keras_rectifiers_export import ExportError, to_onnx, to_saved_model, verify


def test_a_predict_step_of_the_users_own(path):
    class Calibrated(keras.Sequential):
        def predict_step(self, data):
            return ops.softmax(super().predict_step(data) / 3)

    model, x = Calibrated([keras.Input((4,)), layers.Dense(3)]), normal(5, 4)
    to_onnx(model, path)
    np.testing.assert_allclose(run(path, x), model.predict(x, verbose=0), atol=1e-6)
    np.testing.assert_allclose(run(path, x).sum(axis=1), 1, atol=1e-6)


def test_a_predict_that_does_more_than_the_graph_is_not_called_verified(path):
    class Shifted(keras.Sequential):
        def predict(self, x, **options):
            return super().predict(x, **options) + 1

    with pytest.raises(ExportError, match="predict_step"):
        to_onnx(Shifted([keras.Input((4,)), layers.Dense(3)]), path)


def test_resized_uint8_is_as_in_predict_and_not_as_in_an_eager_call(path):
    model = chain((None, None, 3), layers.Resizing(5, 7), layers.Rescaling(0.1), dtype="uint8")
    x = np.random.default_rng(0).integers(0, 256, (2, 31, 18, 3), "uint8")
    to_onnx(model, path)
    np.testing.assert_allclose(run(path, x), model.predict(x, verbose=0), atol=1e-4)


@pytest.mark.parametrize("export", [to_onnx, to_saved_model])
@pytest.mark.parametrize("sample", [None, normal(3, 6)], ids=["no sample", "sample"])
def test_a_model_that_has_diverged(export, sample, path):
    model = mlp(kr.ReLU(name="act"))
    model.layers[0].kernel.assign(np.full((6, 8), np.nan))
    with pytest.raises(ExportError, match="only NaN"):
        export(model, path, sample)
    assert not path.exists()


@pytest.mark.parametrize("export", [to_onnx, to_saved_model])
@pytest.mark.parametrize("callback", [tf.numpy_function, tf.py_function])
def test_a_call_back_into_python(export, callback, path):
    def step(x):
        return tf.reshape(callback(np.negative, [x], tf.float32), tf.shape(x))

    with pytest.raises(ExportError, match="'outside'") as caught:
        export(chain((3,), Step(step, name="outside")), path)
    assert "to_saved_model" not in str(caught.value) and not path.exists()


SERVE = """
import logging, sys, tensorflow as tf
tf.get_logger().addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("absl").addHandler(logging.StreamHandler(sys.stdout))
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
feed = {sys.argv[2]: tf.constant([["b"]]), sys.argv[3]: tf.constant([[-2.0, 3.0]])}
print(serve(**feed)["y"].numpy().tolist())
"""


@pytest.mark.slow
def test_a_saved_model_serves_in_silence_under_the_names_that_the_report_gives(tmp_path):
    city, size = keras.Input((1,), dtype="string", name="Home city"), keras.Input((2,), name="m²")
    code = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(city)
    y = layers.Concatenate(name="y")([code, kr.JumpReLU()(size), 0 * kr.SiLU()(size)[:, 1:]])
    report = to_saved_model(keras.Model([city, size], y), tmp_path / "saved")
    names = [x.name for x in report.inputs]
    assert all(text in str(report) for text in ("Home city", "m²", *names))
    output = run_python("-c", SERVE, tmp_path / "saved", *names)
    assert output == "[[0.0, 0.0, 1.0, 0.0, 3.0, 0.0]]\n"


def test_the_file_says_what_wrote_it_and_holds_the_users_entries(path):
    model = mlp(kr.ReLU(name="act"))
    to_onnx(model, path, metadata={"labels": "chat,é\n"})
    file = onnx.load(path)
    entries = {entry.key: entry.value for entry in file.metadata_props}
    assert entries["labels"] == "chat,é\n" and entries["keras.version"] == keras.version()
    assert entries["keras_rectifiers.version"] == file.producer_version != ""
    assert next(node.name for node in file.graph.node if node.op_type == "Relu").startswith("act")
    assert verify(model, path).layers_checked == 3
