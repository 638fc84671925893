"""What an export costs: time and peak memory on ResNet50, and rewrite time against depth."""

import gc
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import keras
from keras_rectifiers_export.convert import convert
from keras_rectifiers_export.rewrite import rewrite
from keras_rectifiers_export.source import Source
from keras_rectifiers_export.trace import trace

import networks
from keras_rectifiers_export import to_onnx
from timing import print_table


def export_once(ours: bool, folder: str) -> tuple[float, float]:
    """Seconds, and the peak memory of the whole process in GiB."""
    model = keras.saving.load_model(Path(folder, "model.keras"))
    model(networks.images(1))  # Keras's export refuses a model that was never called.
    start = time.perf_counter()
    if ours:
        to_onnx(model, Path(folder, "model.onnx"), progress=False)
    else:
        model.export(f"{folder}/model.onnx", format="onnx", verbose=False)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def save_resnet(folder: str) -> None:
    networks.application("ResNet50").save(Path(folder, "model.keras"))


def whole_export() -> None:
    runs: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    # A new process for each run, since peak memory never goes down.
    pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        pool.apply(save_resnet, [folder])
        for ours in (False, True) * 3:
            runs[ours].append(pool.apply(export_once, [ours, folder]))
    theirs, ours = ([statistics.median(c) for c in zip(*runs[side], strict=True)] for side in runs)
    rows = zip(("Seconds", "Peak memory, GiB"), theirs, ours, strict=True)
    print_table(
        ["ResNet50", "`model.export`", "`to_onnx`", "Ratio"], ([*r, r[2] / r[1]] for r in rows)
    )


def rewrite_against_depth() -> None:
    rows = []
    for blocks in (10, 100):
        traced, seconds = trace(Source(networks.cnn(networks.ours("flatten_t_swish"), blocks))), []
        for _ in range(3):
            model = convert(traced, 20)
            gc.collect()  # The converter's garbage isn't the rewrite's to pay for.
            nodes, start = len(model.graph), time.perf_counter()
            rewrite(model, "cpu")
            seconds.append(time.perf_counter() - start)
        rows.append(
            [blocks, nodes, statistics.median(seconds), 1e3 * statistics.median(seconds) / nodes]
        )
    print_table(["CNN blocks", "Nodes", "Rewrite, s", "ms per node"], rows)


if __name__ == "__main__":
    whole_export()
    rewrite_against_depth()
