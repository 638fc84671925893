"""From a pandas DataFrame to an ONNX file that takes the raw columns.

The data is the diabetes study of Efron, Hastie, Johnstone and Tibshirani, from scikit-learn.
"""

import keras
import numpy as np
import onnxruntime
import pandas as pd
import tensorflow as tf
from keras.utils import FeatureSpace
from sklearn.datasets import load_diabetes

import keras_rectifiers as kr
from keras_rectifiers_export import to_onnx

keras.utils.set_random_seed(0)
frame = load_diabetes(as_frame=True, scaled=False).frame.astype({"sex": "int64"})
frame["weight"] = pd.cut(frame["bmi"], [0, 25, 30, 99], labels=["normal", "overweight", "obese"])

features = {
    "age": FeatureSpace.float_discretized(num_bins=5),
    "sex": FeatureSpace.integer_categorical(),
    "weight": FeatureSpace.string_categorical(),
    "bp": FeatureSpace.float_normalized(),
    "s5": FeatureSpace.float_normalized(),
}
space = FeatureSpace(features)
columns = tf.data.Dataset.from_tensor_slices({name: frame[name].to_numpy() for name in features})
space.adapt(columns.batch(64))

# The head trains on encoded features. The model that ships has the encoding in front of it.
head = keras.Sequential([keras.layers.Dense(32), kr.SwiGLU(), keras.layers.Dense(1)])
head.compile(keras.optimizers.Adam(0.03), "mse")
head.fit(space(next(iter(columns.batch(len(frame))))), frame["target"], epochs=30, verbose=0)
model = keras.Model(space.get_inputs(), head(space.get_encoded_features()))

print(to_onnx(model, "tabular.onnx", sample=frame))

# New patients. One has a weight class that training never saw.
rows = {
    "age": np.float32([[34], [71]]),
    "sex": np.int32([[1], [2]]),
    "weight": np.array([["normal"], ["unknown"]], object),
    "bp": np.float32([[82], [110]]),
    "s5": np.float32([[4.1], [5.3]]),
}
(answers,) = onnxruntime.InferenceSession("tabular.onnx").run(None, rows)
expected = model.predict({name: tf.constant(column) for name, column in rows.items()}, verbose=0)
for ours, theirs in zip(answers[:, 0], expected[:, 0], strict=True):
    print(f"onnxruntime {ours:.2f}  Keras {theirs:.2f}")
