"""SmolLM2-135M's time per token after a prompt of 128, against PyTorch's export with a cache."""

import argparse
import resource
import tempfile
import warnings
from pathlib import Path
from typing import Any

import keras_hub
import numpy as np
import onnxruntime
import torch
import transformers

from keras_rectifiers_export import to_onnx
from networks import manual_sentences
from timing import Feed, print_table, time_files

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = np.random.default_rng(0).integers(0, 40_000, (1, 128))


class Step(torch.nn.Module):
    """With our file's inputs and outputs, so it too computes the last position's logits alone."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.float32, attn_implementation="eager"
        )

    def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> Any:
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export_torch(path: Path) -> None:
    example = (torch.ones(2, 5, dtype=torch.int64), [torch.zeros(2, 3, 7, 64) for _ in range(60)])
    free = torch.export.Dim.DYNAMIC
    shapes = ({0: free, 1: free}, [{0: free, 2: free}] * 60)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Step().eval(), example, path, dynamic_shapes=shapes, opset_version=20, verbose=False
        )


def feeds(path: Path) -> tuple[Feed, Feed]:
    """For the prompt, and for the token after it."""
    session = onnxruntime.InferenceSession(path)
    names = [x.name for x in session.get_inputs()]
    prompt = dict(zip(names, [PROMPT, *[np.zeros((1, 3, 0, 64), "float32")] * 60], strict=True))
    logits, *past = session.run(None, prompt)
    return prompt, dict(zip(names, [logits.argmax(-1), *past], strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files for the next run")
    with tempfile.TemporaryDirectory() as scratch:
        folder = parser.parse_args().keep or Path(scratch)
        files = {name: folder / f"{name}.onnx" for name in ("float32", "int8", "PyTorch")}
        model = keras_hub.models.CausalLM.from_preset(f"hf://{MODEL}", dtype="float32")
        for dtype in ("float32", "int8"):
            if not files[dtype].exists():
                sample = manual_sentences()[:200]
                print(to_onnx(model, files[dtype], sample, dtype=dtype, cache=True, progress=False))
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
                print(f"Peak memory so far: {peak:.1f} GiB\n")
        if not files["PyTorch"].exists():
            export_torch(files["PyTorch"])
        given, rows = {name: feeds(path) for name, path in files.items()}, []
        for index, what in enumerate(("The prompt", "The next token")):
            jobs = {name: (path, given[name][index]) for name, path in files.items()}
            one, two = (time_files(jobs, threads) for threads in (1, 2))
            for dtype in ("float32", "int8"):
                ratios = [times[dtype] / times["PyTorch"] for times in (one, two)]
                rows.append([what, dtype, f"{1e3 * one[dtype]:.3g}", *ratios])
    print_table(["Step", "Precision", "Ours, ms", "Ours ÷ PyTorch's", "On 2 threads"], rows)


if __name__ == "__main__":
    main()
