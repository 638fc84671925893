"""Checking a file's random numbers, and then giving it Keras's in their place."""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from ..capture.draws import OPS
from ..capture.replay import values_of
from ..findings import Fault, Finding
from ..layer_map import Tap
from ..report import Report
from .episodes import Step
from .layers import marks_in
from .player import Played, Player
from .reference import Reference
from .runners import Copy, OnnxFile

_NUMBERS, _MOST_RUNS = 4000, 200
_LIMIT = 3.3  # Over the root of the count. A right file fails one test in a billion.
_CDF: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normal": np.vectorize(lambda x: 0.5 * math.erfc(-x / math.sqrt(2))),
    "uniform": lambda x: np.clip(x, 0, 1),
}


def check_and_take_over(reference: Reference, player: Player, report: Report) -> None:
    """From now on, the file runs with the draws that the record makes for the same inputs."""
    first, file = reference.first, player.file
    if not (ours := _drawn(first)):
        return
    for a, b in itertools.combinations(ours.values(), 2):
        if min(a.size, b.size) > 1 and np.array_equal(a.ravel()[:2], b.ravel()[:2]):
            advice = "Draw once and use the result twice, or give each draw a seed of its own."
            raise Finding("Two draws share a seed, and a file's never do.", advice, Fault.MODEL)
    marked = marks_in(player, reference)
    names = {m.tap: name for name, found in marked.items() for m in found if m.tap.kind in OPS}
    if names.keys() != ours.keys() or not isinstance(file, OnnxFile):
        raise Finding("The file doesn't say where it makes each of the model's draws.")
    _test_distributions(Copy(file, list(names.values())), player.alone(first), names)
    file.take_as_inputs({names[tap]: x.dtype for tap, x in ours.items()})
    player.draws = lambda step: {names[tap]: x for tap, x in _drawn(step).items()}
    report.notes.append(
        f"The file draws its own random numbers, in {len(names)} places. Each draw's distribution "
        "was tested, and then both sides were given the same numbers."
    )
    if first.trace.has_made_up_seeds:
        report.notes.append(
            "TensorFlow's own draws can't be repeated, so the file was compared with the export's "
            "record of the model and not with `predict`. Those of keras.random can."
        )


def _drawn(step: Step) -> dict[Tap, np.ndarray]:
    taps = {tensor: tap for tap, tensor in step.trace.taps.items() if tap.kind in OPS}
    return {taps[x]: value for x, value in values_of(step.trace.graph, step.fed, taps).items()}


def _test_distributions(copy: Copy, played: Played, names: Mapping[Tap, str]) -> None:
    """Kolmogorov and Smirnov's test, and that no two draws and no two runs go together."""
    runs = [played.through(copy.run) for _ in range(2)]
    fewest = max(min(x.size for x in runs[0].values()), 1)
    runs += [played.through(copy.run) for _ in range(min(_NUMBERS // fewest, _MOST_RUNS))]
    series = []
    for tap, name in names.items():
        each = [run[name].ravel()[: _NUMBERS // 2] for run in runs]
        numbers = np.concatenate(each)[: 2 * _NUMBERS]
        if not numbers.size:
            continue
        shares = _CDF[tap.kind](numbers)
        if not _is_uniform(shares):
            raise Finding(f"The file's draw {name!r} doesn't have the {tap.kind} distribution.")
        if np.array_equal(each[0], each[1]):
            raise Finding(f"The file's draw {name!r} is the same in every run.")
        series.append(shares)
    for a, b in itertools.combinations(series, 2):
        # The difference of two independent shares, taken around a circle, is uniform too.
        if not _is_uniform((a[: len(b)] - b[: len(a)]) % 1):
            raise Finding("Two of the file's draws aren't independent.")


def _is_uniform(shares: np.ndarray) -> bool:
    count = len(shares)
    gap = np.abs(np.sort(shares) - (np.arange(count) + 0.5) / count).max()
    return bool(gap <= _LIMIT / math.sqrt(count))
