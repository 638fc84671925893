import keras
import numpy as np
import pytest

from exporting import export

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "most_transposes"),
    # ConvNeXt normalizes over channels-last in every block.
    [("MobileNetV3Small", 1), ("EfficientNetB0", 1), ("ResNet50", 1), ("ConvNeXtTiny", 44)],
)
def test_an_application(name, most_transposes, path):
    options = {"weights": None, "input_shape": (96, 96, 3), "classifier_activation": None}
    model = getattr(keras.applications, name)(**options)
    images = np.random.default_rng(0).uniform(0, 255, (8, 96, 96, 3)).astype("float32")
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    assert np.abs(model(images)).max() > 0.1
    found = export(model, path, images[:2], tolerance=2e-4)
    assert found["Transpose"] <= most_transposes
    assert not {"Where", "Erf"} & set(found)
