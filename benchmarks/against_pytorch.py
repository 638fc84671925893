"""onnxruntime latency of our export against torch.onnx.export of the same architecture."""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch

from keras_rectifiers_export import to_onnx
from timing import Feed, print_table, time_files
from twins import TWINS, Twins


def torch_feed(twins: Twins, size: tuple[int, ...]) -> Feed:
    feed = twins.inputs(*size)
    return {
        k: np.ascontiguousarray(np.moveaxis(x, -1, 1)) if twins.is_image else x
        for k, x in feed.items()
    }


def export_both(twins: Twins, folder: Path) -> dict[str, Path]:
    files = {side: folder / f"{side}.onnx" for side in ("ours", "torch")}
    to_onnx(twins.keras_model(), files["ours"], optimize_for=twins.optimize_for, progress=False)
    example = torch_feed(twins, (2, 8, 8)[: len(twins.sizes[0])])
    axes = dict(enumerate(("batch", "length")[: len(twins.sizes[0])]))
    module = twins.torch_model().eval()
    # torch.export fixes the length of a recurrent layer, and the older exporter doesn't.
    is_recurrent = any(isinstance(part, torch.nn.RNNBase) for part in module.modules())
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(map(torch.from_numpy, example.values())),
            files["torch"],
            input_names=list(example),
            dynamic_axes=dict.fromkeys(example, axes),
            opset_version=20,
            dynamo=not is_recurrent,
            verbose=False,
        )
    return files


def describe(size: tuple[int, ...]) -> str:
    real = f", {size[2]} real" if size[2:] and size[2] < size[1] else ""
    return "×".join(map(str, size[:2])) + real


def compare(name: str, folder: Path) -> list[list[object]]:
    twins = TWINS[name]
    files = export_both(twins, folder)
    names = [x.name for x in onnx.load(files["ours"]).graph.input]
    rows = []
    for size in twins.sizes:
        ours = twins.inputs(*size)
        ours = ours if len(names) > 1 else dict(zip(names, ours.values(), strict=True))
        jobs = {"ours": (files["ours"], ours), "torch": (files["torch"], torch_feed(twins, size))}
        jobs["again"] = jobs["torch"]  # The same file twice shows the run's noise.
        one, two = (time_files(jobs, threads) for threads in (1, 2))
        noise = max(abs(times["again"] / times["torch"] - 1) for times in (one, two))
        ratios = [times["ours"] / times["torch"] for times in (one, two)]
        rows.append([name, describe(size), f"{1e3 * one['ours']:.3g}", *ratios, f"{noise:.0%}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(TWINS)}")
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names or TWINS:
            (folder := Path(args.keep or scratch, name)).mkdir(parents=True, exist_ok=True)
            rows += compare(name, folder)
    header = ["Model", "Batch × length", "Ours, ms", "Ours ÷ PyTorch's", "On 2 threads", "Noise"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
