"""Our files give Keras's answers in old releases of onnxruntime, and in its web build."""

import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_rectifiers as kr
from exporting import Step, chain, cnn, normal, predicted, texts, trained
from keras_rectifiers_export import to_onnx
from zoo import ZOO

# The files are exported once, so these tests stay in one process.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("runtimes")]
RUNNERS = Path(__file__).parents[1] / "runtimes"


def models():
    """A name, a model, its input and the export's options."""
    for target in ("cpu", "portable"):
        for name in (*kr.names(), "SwiGLU", "GEGLU", "ReGLU"):
            layer = kr.get(name) if name.islower() else getattr(kr, name)()
            yield f"{name}_{target}", cnn(layer), 3 * normal(2, 8, 8, 3), {"optimize_for": target}
    for build, (inputs, _) in ZOO.items():
        if build.__name__ != "saturated":  # Its logits are too large to compare this way.
            yield build.__name__, build(), inputs(0), {}
    # Some releases fuse the padding into the pooling, where it no longer counts as zeros.
    for pool in (layers.MaxPooling2D, layers.AveragePooling2D):
        model = chain((6, 6, 2), layers.ZeroPadding2D(), pool(3, 2))
        yield f"padded_{pool.__name__}", model, normal(2, 6, 6, 2) - 3, {}
    # And some take the variance as the mean square less the squared mean.
    model = trained(chain((5, 16), layers.LayerNormalization()))
    yield "large_mean", model, normal(2, 5, 16) + 100, {}
    # Or read stray memory for a row of a SimpleRNN that is all padding.
    steps = [layers.Embedding(5, 3, mask_zero=True), layers.SimpleRNN(2)]
    yield "padding", trained(chain((2,), *steps, dtype="int32")), np.int32([[1, 2], [0, 0]]), {}
    # And leave a row of length 0 unwritten in ReverseSequence.
    flip = Step(lambda x: tf.reverse_sequence(x, tf.cast(x[:, 0], "int32"), 1))
    yield (
        "reversed",
        chain((3,), flip),
        np.float32([[0, 5, 6], [2, 7, 8]]),
        {"sample": np.ones((2, 3))},
    )
    wide = Step(lambda x: tf.cos(x) + tf.reduce_sum(x), dtype="float64")
    yield "cosine", chain((3,), wide, dtype="float64"), normal(2, 3).astype(float), {}
    # Or fuse a float64 product with a transpose or a scale, into an op that has no float64.
    gram = Step(lambda x: tf.matmul(x * 0.3, x, transpose_b=True) / 3, dtype="float64")
    yield "gram", chain((3, 2), gram, dtype="float64"), normal(2, 3, 2).astype(float), {}
    words = layers.TextVectorization(vocabulary=["café", "dont", "stop"])
    yield "punctuation", chain((), words, dtype="string"), texts("Don't\tSTOP, café!", "", "É"), {}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A folder of files with their inputs in cases.json, and Keras's answers."""
    keras.utils.set_random_seed(0)
    folder, cases, expected = tmp_path_factory.mktemp("files"), {}, {}
    for name, model, x, options in models():
        report = to_onnx(model, folder / f"{name}.onnx", **options)
        assert report.onnxruntime == "1.17"
        (spec,) = report.inputs
        cases[name] = {"type": spec.dtype, "dims": x.shape, "data": x.ravel().tolist()}
        (expected[name],) = predicted(model, x)
    (folder / "cases.json").write_text(json.dumps(cases))
    return folder, expected


def assert_answers(command, exported, **options):
    folder, expected = exported
    done = subprocess.run([*command, folder], stdout=subprocess.PIPE, check=True, **options)
    answers = json.loads(done.stdout)
    for name, want in expected.items():
        want, got = np.asarray(want, float), answers[name]
        assert tuple(got["dims"]) == want.shape, name
        atol = 1e-4 * np.abs(want).max()
        np.testing.assert_allclose(got["data"], want.ravel(), 0, atol, err_msg=name)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="onnxruntime 1.17 has no wheel for it")
@pytest.mark.parametrize("version", ["1.17.0", "1.23.2"])
def test_an_old_release(version, exported, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path]
    subprocess.run([*pip, f"onnxruntime=={version}", "numpy<2"], check=True)
    # With -S it can import nothing but what was just installed.
    command = [sys.executable, "-S", RUNNERS / "run.py"]
    assert_answers(command, exported, env={"PYTHONPATH": str(tmp_path), "LC_ALL": "C"})


def test_the_web_build_under_node(exported, tmp_path):
    subprocess.run(["npm", "install", "--prefix", tmp_path, "onnxruntime-web@1.31.1"], check=True)
    assert_answers(["node", RUNNERS / "run.js"], exported, cwd=tmp_path)


def test_the_report_names_the_release_that_a_file_needs(path):
    product = chain((3,), Step(lambda x: tf.reduce_prod(x, 1), dtype="float64"), dtype="float64")
    assert "needs    onnxruntime 1.20 or later" in str(to_onnx(product, path))
    assert to_onnx(chain((3,), layers.Dense(2)), path, opset=23).onnxruntime == "1.23"
    quantized = to_onnx(chain((8,), layers.Dense(8)), path, normal(200, 8), opset=23, dtype="int8")
    assert quantized.onnxruntime == "1.24"
