import keras
import numpy as np

import keras_rectifiers as kr
from keras_rectifiers_export import to_onnx

x = np.random.default_rng(0).normal(size=(512, 8)).astype("float32")
model = keras.Sequential([keras.layers.Dense(32), kr.RReLU(), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, np.abs(x[:, :1]), epochs=20, verbose=0)
model.save("model.keras")
print(to_onnx(model, "model.onnx", sample=x))
