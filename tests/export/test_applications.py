import keras
import numpy as np
import pytest

from exporting import assert_agrees, export, ops_in
from keras_rectifiers_export import to_onnx, verify

pytestmark = pytest.mark.slow
IMAGES = np.random.default_rng(0).uniform(0, 255, (8, 96, 96, 3)).astype("float32")


def untrained(name):
    """With BatchNormalization statistics that fit the images, so that no output fades away."""
    options = {"weights": None, "input_shape": (96, 96, 3), "classifier_activation": None}
    model = getattr(keras.applications, name)(**options)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(IMAGES, training=True)
    return model


@pytest.mark.parametrize(
    ("name", "most_transposes"),
    # ConvNeXt normalizes over channels-last in every block.
    [("MobileNetV3Small", 1), ("ResNet50", 1), ("ConvNeXtTiny", 44)],
)
def test_an_application(name, most_transposes, path):
    model = untrained(name)
    assert np.abs(model(IMAGES)).max() > 0.1
    found = export(model, path, IMAGES[:2], tolerance=2e-4)
    assert found["Transpose"] <= most_transposes
    assert not {"Where", "Erf"} & set(found)


@pytest.mark.usefixtures("verdicts_only")
def test_a_network_that_is_unstable_on_generated_inputs(path):
    keras.utils.set_random_seed(101)
    model = untrained("EfficientNetB0")
    assert to_onnx(model, path).passed
    found = ops_in(path)
    assert found["Transpose"] <= 1 and not {"Where", "Erf"} & set(found)
    assert_agrees(path, model, IMAGES, atol=1e-3)
    kernel = model.get_layer("block2a_dwconv").kernel
    kernel.assign(1.01 * kernel)
    assert not verify(model, path).passed
