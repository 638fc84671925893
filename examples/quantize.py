"""Quantize a portable export to 8 bits with onnxruntime, and compare accuracy."""

import tempfile
from pathlib import Path

from onnxruntime import quantization

import digits
from keras_rectifiers_export import to_onnx


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"image": digits.X_TRAIN[i : i + 50]} for i in range(0, 500, 50))

    def get_next(self):
        return next(self.batches, None)


with tempfile.TemporaryDirectory() as folder:
    exported, prepared, small = (Path(folder, f"{n}.onnx") for n in ("float", "prepared", "int8"))
    for name in ("rrelu", "gelu", "hard_swish"):
        to_onnx(digits.train(name), exported, optimize_for="portable")
        quantization.quant_pre_process(exported, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(prepared, small, Calibration())
        for label, file in (("float32", exported), ("int8", small)):
            size = file.stat().st_size / 1024
            print(f"{name:11} {label:8} {digits.onnx_accuracy(file):.1%}  {size:.0f} KiB")
