"""A sparse autoencoder in onnxruntime: our export against PyTorch's, with the same weights."""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import onnxruntime
import torch
from keras import layers

import keras_rectifiers as kr
from keras_rectifiers_export import to_onnx
from timing import print_table, time_files

BATCHES = (1, 64)
LARGE_BATCH = 4096
PEAK = """
import re, sys, numpy, onnxruntime
x = numpy.load(sys.argv[2])
onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": x})
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


class Case(NamedTuple):
    """`active` is TopK's k, and for JumpReLU the mean number of units above the threshold."""

    kind: str
    inputs: int
    units: int
    active: int


CASES = [
    Case("TopK", 768, 24576, 32),
    Case("TopK", 512, 8192, 32),
    Case("JumpReLU", 768, 24576, 32),
    Case("JumpReLU", 512, 8192, 32),
    Case("TopK", 784, 4096, 32),
    Case("TopK", 784, 1024, 32),
    Case("TopK", 128, 1024, 16),
    Case("JumpReLU", 784, 1024, 32),
    Case("JumpReLU", 512, 8192, 4096),
]


class Autoencoder(torch.nn.Module):
    def __init__(self, case: Case, model: Any) -> None:
        super().__init__()
        self.case = case
        self.encode, self.decode = (self._linear(model.layers[n]) for n in (0, 2))
        self.threshold = [torch.tensor(weight) for weight in model.layers[1].get_weights()]

    @staticmethod
    def _linear(dense: Any) -> torch.nn.Linear:
        kernel, bias = dense.get_weights()
        linear = torch.nn.Linear(*kernel.shape)
        linear.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
        return linear

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        z = self.encode(x)
        if self.case.kind == "JumpReLU":
            return self.decode(z * (z > self.threshold[0]))
        values, places = z.topk(self.case.active, sorted=False)
        return self.decode(torch.zeros_like(z).scatter(-1, places, values.relu()))


def examples(case: Case, batch: int) -> np.ndarray:
    return np.random.default_rng(batch).standard_normal((batch, case.inputs), "float32")


def keras_model(case: Case) -> Any:
    encode = layers.Dense(case.units, bias_initializer="uniform")
    code = kr.TopK(case.active) if case.kind == "TopK" else kr.JumpReLU()
    decode = layers.Dense(case.inputs, bias_initializer="uniform")
    model = keras.Sequential([keras.Input((case.inputs,), name="x"), encode, code, decode])
    if case.kind == "JumpReLU":
        level = np.quantile(encode(examples(case, 100)), 1 - case.active / case.units)
        spread = np.random.default_rng(0).uniform(0.98, 1.02, case.units)
        code.set_weights([max(level, 1e-3) * spread])
    return model


def export_both(case: Case, folder: Path) -> dict[str, Path]:
    files = {side: folder / f"{side}.onnx" for side in ("ours", "torch")}
    model, x = keras_model(case), examples(case, 8)
    to_onnx(model, files["ours"], x, progress=False)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Autoencoder(case, model).eval(),
            (torch.from_numpy(x),),
            files["torch"],
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
            verbose=False,
        )
    ours, theirs = (onnxruntime.InferenceSession(f).run(None, {"x": x}) for f in files.values())
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    return files


def peak_memory(file: Path, x: np.ndarray) -> int:
    """Of a new process that runs the file once."""
    np.save(file.with_suffix(".npy"), x)
    return int(
        subprocess.check_output([sys.executable, "-c", PEAK, file, file.with_suffix(".npy")])
    )


def compare(case: Case, folder: Path) -> list[object]:
    files = export_both(case, folder)
    row: list[object] = [case.kind, f"{case.inputs} × {case.units:,}", f"{case.active:,}"]
    for batch in BATCHES:
        times = time_files({k: (f, {"x": examples(case, batch)}) for k, f in files.items()}, 1)
        row += [f"{1e3 * times['ours']:.3g}", times["ours"] / times["torch"]]
    ours, theirs = (peak_memory(file, examples(case, LARGE_BATCH)) for file in files.values())
    return [*row, ours / theirs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=range(len(CASES)))
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for number in args.rows:
            (folder := Path(args.keep or scratch, str(number))).mkdir(parents=True, exist_ok=True)
            rows.append(compare(CASES[number], folder))
    times = [title for n in BATCHES for title in (f"Batch {n}, ms", "÷ PyTorch's")]
    memory = f"Memory at {LARGE_BATCH:,} ÷ PyTorch's"
    print_table(["Code", "Inputs × units", "Active", *times, memory], rows)


if __name__ == "__main__":
    main()
