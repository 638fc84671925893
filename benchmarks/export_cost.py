"""What an export costs in time and memory, with its check, and how that grows with the model."""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import networks
from keras_rectifiers_export import to_onnx
from timing import print_table

GROWTH: dict[str, tuple[Callable[[int], Any], tuple[int, ...]]] = {
    "residual blocks": (networks.residual, (30, 300)),
    "categorical inputs": (networks.categorical, (10, 60)),
    "words": (networks.text_classifier, (100_000, 1_000_000)),
}


def export_once(build: Callable[[Any], Any], argument: Any, ours: bool) -> tuple[float, float]:
    model = build(argument)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        if ours:
            to_onnx(model, Path(folder, "model.onnx"), progress=False)
        else:
            model.export(f"{folder}/model.onnx", format="onnx", verbose=False)
        seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def cost(build: Callable[[Any], Any], argument: Any, ours: bool = True, runs: int = 1) -> Any:
    """Seconds, and the process's peak memory in GiB. A peak never falls, so each has its own."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = [pool.apply(export_once, [build, argument, ours]) for _ in range(runs)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def against_keras() -> None:
    sides = [cost(networks.application, "ResNet50", ours, runs=3) for ours in (False, True)]
    rows = zip(("Seconds", "Peak memory, GiB"), *sides, strict=True)
    header = ["ResNet50", "`model.export`", "`to_onnx`", "Ratio"]
    print_table(header, ([*row, row[2] / row[1]] for row in rows))


def growth() -> None:
    rows = (
        [f"{size:,} {name}", *cost(build, size)]
        for name, (build, sizes) in GROWTH.items()
        for size in sizes
    )
    print_table(["Model", "Seconds", "Peak memory, GiB"], rows)


def large() -> None:
    rows = [["3 GiB of weights", *cost(networks.wide, 12)]]
    print_table(["Model", "Seconds", "Peak memory, GiB"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (against_keras, growth, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(parts)}")
    for name in parser.parse_args().names or parts:
        parts[name]()
