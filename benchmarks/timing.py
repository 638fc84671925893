"""Timing things side by side, and printing the results."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime

Feed = dict[str, np.ndarray]


def interleaved(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds per call. Each round runs every job, so drift hits them alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            job()  # Untimed, to refill the caches that the other jobs emptied.
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def time_files(files: Mapping[str, tuple[Path, Feed]], threads: int) -> dict[str, float]:
    """The median over fresh sessions, since where its buffers land moves one's speed by 10%."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise one session's idle threads spin through the next one's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runs = []
    for _ in range(5):
        jobs = {
            name: functools.partial(onnxruntime.InferenceSession(file, options).run, None, feed)
            for name, (file, feed) in files.items()
        }
        once = 2 * sum(interleaved(jobs, 1).values())
        runs.append(interleaved(jobs, min(max(int(0.5 / once), 15 if once < 0.2 else 3), 300)))
    return {name: statistics.median(run[name] for run in runs) for name in files}


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in row), "|")
    print(flush=True)
