"""Export digit classifiers in float32 and in int8, and compare size and accuracy."""

import tempfile
from pathlib import Path

import digits
from keras_rectifiers_export import to_onnx

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "digits.onnx")
    for name in ("rrelu", "gelu", "hard_swish"):
        model = digits.train(name)
        for dtype in ("float32", "int8"):
            to_onnx(model, file, sample=digits.X_TRAIN, dtype=dtype, progress=False)
            size = file.stat().st_size / 1024
            print(f"{name:11} {dtype:8} {digits.onnx_accuracy(file):.1%}  {size:.0f} KiB")
