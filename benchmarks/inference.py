"""onnxruntime latency of our export against Keras's own, for every activation."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from matplotlib.figure import Figure

import networks
from keras_rectifiers_export import to_onnx
from timing import interleaved, print_table

TARGETS = {
    "rrelu": 3.5,
    "flatten_t_swish": 2.5,
    "eswish": 2,
    "elu": 1.7,
    "softplus": 3.5,
    "mish": 6,
    "gelu_tanh": 2,
    "hard_swish": 1.8,
}
Times = dict[str, float]


def export_both(baseline: Any, model: Any, x: np.ndarray, stem: Path) -> dict[str, Path]:
    files = {side: stem.with_suffix(f".{side}.onnx") for side in ("keras", "ours")}
    baseline(x)
    baseline.export(str(files["keras"]), format="onnx", verbose=False)
    to_onnx(model, files["ours"], progress=False)
    return files


def measure(files: dict[str, Path], x: np.ndarray, threads: int, rounds: int) -> Times:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise one session's idle threads spin through the next one's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runs = []
    for _ in range(5):  # Where its buffers happen to land moves a session's speed by up to 10%.
        jobs = {}
        for side, file in files.items():
            session = onnxruntime.InferenceSession(file, options)
            jobs[side] = functools.partial(session.run, None, {session.get_inputs()[0].name: x})
        theirs, ours = jobs["keras"]()[0], jobs["ours"]()[0]
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
        runs.append(interleaved(jobs, rounds))
    return {side: statistics.median(run[side] for run in runs) for side in files}


def compare(
    network: Any, x: np.ndarray, names: list[str], folder: Path
) -> dict[int, dict[str, Times]]:
    files = {
        name: export_both(
            network(networks.BASELINES[name]), network(networks.ours(name)), x, folder / name
        )
        for name in dict.fromkeys(["relu", *names])
    }
    floor = {"floor": files["relu"]["keras"]}
    return {n: {name: measure(files[name] | floor, x, n, 15) for name in names} for n in (1, 2)}


def report(title: str, results: dict[int, dict[str, Times]]) -> None:
    one, two = results[1], results[2]
    floors = [1e3 * statistics.median(t["floor"] for t in r.values()) for r in (one, two)]
    print(
        f"{title}: the ReLU floor is {floors[0]:.2f} ms on one thread, {floors[1]:.2f} ms on two\n"
    )
    print_table(
        ["Activation", "Keras ÷ floor", "Ours ÷ floor", "Speed-up", "Speed-up, 2 threads"],
        (
            [f"`{n}`", t["keras"] / t["floor"], t["ours"] / t["floor"], gain(t), gain(two[n])]
            for n, t in one.items()
        ),
    )


def gain(times: Times) -> float:
    return times["keras"] / times["ours"]


def draw(results: dict[str, Times], path: Path) -> None:
    names = sorted(results, key=lambda name: results[name]["keras"] / results[name]["floor"])
    figure = Figure(figsize=(7.5, 7), layout="constrained")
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
    parser.add_argument("names", nargs="*", help="activations; default: all, and MobileNetV3Small")
    parser.add_argument("--chart", type=Path, help="where to save the chart")
    args = parser.parse_args()
    names, rng = args.names or list(networks.BASELINES), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        cnn = compare(
            networks.cnn, rng.standard_normal((4, 64, 64, 3), "float32"), names, Path(folder)
        )
        report("CNN", cnn)
        report(
            "MLP",
            compare(networks.mlp, rng.standard_normal((256, 256), "float32"), names, Path(folder)),
        )
        if args.names:
            return
        rows = [(f"`{name}`", target, gain(cnn[1][name])) for name, target in TARGETS.items()]
        rows.append(("geometric mean", 3, statistics.geometric_mean(row[2] for row in rows)))
        model, x = networks.application("MobileNetV3Small"), networks.images(1)
        files = export_both(model, model, x, Path(folder, "mobilenet"))
        one, two = (measure(files, x, threads, 60) for threads in (1, 2))
        rows.append(("MobileNetV3Small", 1.25, gain(one)))
        print_table(
            ["Speed-up", "Target", "Measured", ""],
            ([*r, "met" if r[2] >= r[1] else "MISSED"] for r in rows),
        )
        print(
            f"MobileNetV3Small: {1e3 * one['keras']:.2f} ms to {1e3 * one['ours']:.2f} ms on one "
            f"thread, {gain(two):.2f} times faster on two\n"
        )
    if args.chart:
        draw(cnn[1], args.chart)


if __name__ == "__main__":
    main()
