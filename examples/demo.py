"""Train a CNN with each activation, save and reload it, export it twice, and run the ONNX file."""

import os
import tempfile
from pathlib import Path

# TensorFlow announces its oneDNN kernels whatever the log level, unless they are off.
os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")

import keras

import digits
import keras_rectifiers as kr
from keras_rectifiers_export import to_onnx, to_saved_model

ROW = "{:>5}  {:16}{:>8}{:>13}{:>12}{:>12}"

print(f"Handwritten digits: {len(digits.X_TRAIN)} to train on, {len(digits.X_TEST)} to test.\n")
print(f"{'':23}{'test accuracy':>21}{'largest error':>24}")
print(ROW.format("", "activation", "Keras", "onnxruntime", "ONNX", "SavedModel"), flush=True)
with tempfile.TemporaryDirectory() as folder:
    saved, onnx_file = Path(folder, "model.keras"), Path(folder, "model.onnx")
    for number, name in enumerate(kr.names(), 1):
        digits.train(name).save(saved)
        model = keras.saving.load_model(saved)
        reports = [
            to_onnx(model, onnx_file, digits.X_TEST, progress=False),
            to_saved_model(model, Path(folder, "saved_model"), digits.X_TEST, progress=False),
        ]
        accuracies = [digits.accuracy(model(digits.X_TEST)), digits.onnx_accuracy(onnx_file)]
        cells = [f"{a:.1%}" for a in accuracies] + [f"{r.max_abs_error:.1e}" for r in reports]
        print(ROW.format(f"{number}/{len(kr.names())}", name, *cells), flush=True)
print("\nEvery file passed its check. The error is the largest difference from Keras's scores.")
