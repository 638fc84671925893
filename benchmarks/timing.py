"""Timing things side by side, and printing the results."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping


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


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in row), "|")
    print(flush=True)
