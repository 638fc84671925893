"""Run the file that quickstart.py wrote, with nothing but onnxruntime and NumPy."""

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
x = np.random.default_rng(1).normal(size=(3, 8)).astype("float32")
print(session.run(None, {session.get_inputs()[0].name: x})[0])
