"""Swap the activations of MobileNetV3Small and ResNet50, then train, save and export each.

The networks are untrained and the images random. For real use, pass weights="imagenet".
"""

import tempfile
from pathlib import Path

import keras
import numpy as np

import keras_rectifiers as kr
from keras_rectifiers_export import to_onnx

keras.utils.set_random_seed(0)
images, labels = np.random.uniform(0, 255, (8, 64, 64, 3)).astype("float32"), np.arange(8)

for name, old, new in (
    ("MobileNetV3Small", ["relu", "hard_swish"], kr.RReLU(seed=1)),
    ("ResNet50", "relu", kr.PReLU(axis=-1)),
):
    model = getattr(keras.applications, name)(weights=None, input_shape=(64, 64, 3), classes=8)
    swapped = kr.swap_activations(model, old, new)
    count = sum(isinstance(layer, type(new)) for layer in swapped.layers)
    print(f"{name}: {count} sites are now {type(new).__name__}")

    for layer in swapped.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0  # So that these few steps set the statistics.
    swapped.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy")
    losses = swapped.fit(images, labels, epochs=5, verbose=0).history["loss"]
    print(f"Loss {losses[0]:.2f} to {losses[-1]:.2f}")

    with tempfile.TemporaryDirectory() as folder:
        swapped.save(Path(folder, "model.keras"))
        reloaded = keras.saving.load_model(Path(folder, "model.keras"), safe_mode=True)
        print(to_onnx(reloaded, Path(folder, "model.onnx"), images), end="\n\n")
