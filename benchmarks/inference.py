"""onnxruntime latency of our export against Keras's own, for every activation."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from matplotlib.figure import Figure

import networks
from keras_rectifiers_export import to_onnx
from timing import print_table, time_files

Times = dict[str, float]


def export_both(baseline: Any, model: Any, x: np.ndarray, stem: Path) -> dict[str, Path]:
    files = {side: stem.with_suffix(f".{side}.onnx") for side in ("keras", "ours")}
    baseline(x)
    baseline.export(str(files["keras"]), format="onnx", verbose=False)
    to_onnx(model, files["ours"], progress=False)
    return files


def measure(files: dict[str, Path], x: np.ndarray, threads: int) -> Times:
    sessions = {side: onnxruntime.InferenceSession(file) for side, file in files.items()}
    feeds = {side: {session.get_inputs()[0].name: x} for side, session in sessions.items()}
    theirs, ours = (sessions[side].run(None, feeds[side])[0] for side in ("keras", "ours"))
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
    del sessions  # Their idle threads would spin.
    return time_files({side: (file, feeds[side]) for side, file in files.items()}, threads)


def compare(
    network: Any, x: np.ndarray, threads: tuple[int, ...], names: list[str], folder: str
) -> dict[int, dict[str, Times]]:
    files = {
        name: export_both(
            network(networks.baseline(name)), network(networks.ours(name)), x, Path(folder, name)
        )
        for name in dict.fromkeys(["relu", *names])
    }
    floor = {"floor": files["relu"]["keras"]}
    return {n: {name: measure(files[name] | floor, x, n) for name in names} for n in threads}


def report(results: dict[str, dict[int, dict[str, Times]]]) -> None:
    cnn, mlp = results["CNN"], results["MLP"]
    for title, found in results.items():
        floor = 1e3 * statistics.median(times["floor"] for times in found[1].values())
        mean = statistics.geometric_mean(map(gain, found[1].values()))
        print(f"{title}: {floor:.2f} ms with ReLU. The speed-ups' geometric mean is {mean:.2f}.\n")
    print_table(
        ["Activation", "CNN, ours ÷ ReLU's", "Speed-up", "On 2 threads", "MLP speed-up"],
        (
            [f"`{n}`", t["ours"] / t["floor"], gain(t), gain(cnn[2][n]), gain(mlp[1][n])]
            for n, t in cnn[1].items()
        ),
    )


def gain(times: Times) -> float:
    return times["keras"] / times["ours"]


def draw(results: dict[str, Times], path: Path) -> None:
    names = sorted(results, key=lambda name: results[name]["keras"] / results[name]["floor"])
    figure = Figure(figsize=(7.5, 8.5), layout="constrained")
    axes = figure.subplots()
    for offset, side, label, colour in (
        (0.2, "keras", "model.export", "#b0b0b0"),
        (-0.2, "ours", "to_onnx", "#1f6fb4"),
    ):
        ratios = [results[name][side] / results[name]["floor"] for name in names]
        bars = axes.barh(np.arange(len(names)) + offset, ratios, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel(
        "Time of the CNN in onnxruntime, as a multiple of the ReLU network's (1 thread)"
    )
    axes.margins(x=0.06, y=0.01)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="activations; default: all")
    parser.add_argument("--chart", type=Path, help="where to save the chart")
    args = parser.parse_args()
    names, rng = args.names or networks.NAMES, np.random.default_rng(0)
    cases = {"CNN": (networks.cnn, (4, 64, 64, 3), (1, 2)), "MLP": (networks.mlp, (256, 256), (1,))}
    with tempfile.TemporaryDirectory() as folder:
        results = {
            title: compare(network, rng.standard_normal(shape, "float32"), threads, names, folder)
            for title, (network, shape, threads) in cases.items()
        }
    report(results)
    if args.chart:
        draw(results["CNN"][1], args.chart)


if __name__ == "__main__":
    main()
