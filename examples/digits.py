"""scikit-learn's handwritten digits, and a small CNN trained on them."""

import keras
import numpy as np
import onnxruntime
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_rectifiers as kr

_images, _labels = load_digits(return_X_y=True)
_images = (_images / 16).reshape(-1, 8, 8, 1).astype("float32")
X_TRAIN, X_TEST, Y_TRAIN, Y_TEST = train_test_split(_images, _labels, random_state=0)


def train(activation):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8, 8, 1), name="image")])
    for layer in (layers.Conv2D(16, 3), layers.Conv2D(32, 3)):
        model.add(layer)
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(kr.get(activation))
    model.add(layers.Flatten())
    model.add(layers.Dense(10, name="scores"))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.003), loss)
    model.fit(X_TRAIN, Y_TRAIN, epochs=12, verbose=0)
    return model


def accuracy(scores):
    return np.mean(np.argmax(scores, axis=1) == Y_TEST)


def onnx_accuracy(path):
    return accuracy(onnxruntime.InferenceSession(path).run(None, {"image": X_TEST})[0])
