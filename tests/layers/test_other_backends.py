import keras
import numpy as np
import onnxruntime
import pytest

import keras_rectifiers as kr
from backends import BACKEND, run_python
from keras_rectifiers_export import ExportError, to_onnx

pytestmark = pytest.mark.skipif(BACKEND == "tensorflow", reason="needs JAX or PyTorch")


def test_a_model_trained_here_exports_through_the_command(tmp_path):
    inputs = keras.Input((4,), name="x")
    branches = [kr.get(name)(keras.layers.Dense(4)(inputs)) for name in kr.names()]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.concatenate(branches)))
    model.compile(keras.optimizers.Adam(0.01), "mse")
    x = np.random.normal(size=(256, 4)).astype("float32")
    loss = model.fit(x, np.abs(x[:, :1]), epochs=6, verbose=0).history["loss"]
    assert loss[-1] < loss[0] / 4

    with pytest.raises(ExportError, match=f"uses {BACKEND}.*keras-rectifiers export"):
        to_onnx(model, tmp_path / "model.onnx")
    model.save(tmp_path / "model.keras")
    run_python("-m", "keras_rectifiers_export", "export", "model.keras", "model.onnx", cwd=tmp_path)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(y, model.predict(x, verbose=0), atol=1e-5)


WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = sys.modules["tf_keras"] = None  # Importing either is now an error.
import keras, numpy, keras_rectifiers as kr
steps = [kr.get(name) for name in kr.names()] + [kr.TopK(2), kr.SwiGLU()]
inputs = keras.Input((4,))
hidden = keras.layers.Lambda(lambda x: 2 * x)(keras.layers.Dense(4, "tanh")(inputs))
model = keras.Model(inputs, keras.layers.concatenate([step(hidden) for step in steps]))
model.compile("sgd", "mse")
x = numpy.random.normal(size=(8, 4)).astype("float32")
swapped = kr.swap_activations(model, "tanh", "prelu")
swapped.fit(x, x[:, :1], verbose=0, callbacks=[kr.ActivationStatsLogger(x)])
print(len(kr.plot(kr.activation_stats(swapped, x)).axes), len(kr.plot("gelu").axes))
"""


def test_the_layers_and_tools_run_without_tensorflow():
    assert run_python("-c", WITHOUT_TENSORFLOW).split()[-2:] == [str(len(kr.names()) + 3), "1"]
