"""Checking a file's random numbers, and then giving it Keras's in their place."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .. import layer_map
from ..aliases import TfTensor
from ..capture.draws import OPS
from ..capture.record import Tensor
from ..capture.replay import replay
from ..capture.trace import Trace
from ..findings import Fault, Finding
from ..layer_map import Tap
from ..report import Report
from .layers import Copy
from .pairing import Pairing
from .reference import Reference
from .runners import File, OnnxFile

_NUMBERS, _MOST_RUNS = 4000, 200
_LIMIT = 3.3  # Over the root of the count. A right file fails one test in a billion.
_CDF: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normal": np.vectorize(lambda x: 0.5 * math.erfc(-x / math.sqrt(2))),
    "uniform": lambda x: np.clip(x, 0, 1),
}


def check_and_take_over(reference: Reference, file: File, report: Report) -> None:
    """From now on, the file runs with the draws that the record makes for the same inputs."""
    case, subject = reference.cases[0], reference.subject
    if not (ours := _drawn(case.trace, case.inputs)):
        return
    for a, b in itertools.combinations(ours.values(), 2):
        if min(a.size, b.size) > 1 and np.array_equal(a.ravel()[:2], b.ravel()[:2]):
            advice = "Draw once and use the result twice, or give each draw a seed of its own."
            raise Finding("Two draws share a seed, and a file's never do.", advice, Fault.MODEL)
    marked = layer_map.loads(file.metadata.get(layer_map.KEY, ""), subject.source.fingerprint)
    names = {m.tap: name for name, found in marked.items() for m in found if m.tap.kind in OPS}
    if names.keys() != ours.keys() or not isinstance(file, OnnxFile):
        raise Finding("The file doesn't say where it makes each of the model's draws.")
    pairing = Pairing(reference, file, file.channels_first)
    _test_distributions(Copy(file, list(names.values())), pairing, names, case.inputs)

    def draws_for(inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        found = _drawn(subject.traces.at(tuple(x.shape for x in inputs)), inputs)
        return {name: found[tap] for tap, name in names.items()}

    file.take_as_inputs({names[tap]: x.dtype for tap, x in ours.items()}, draws_for)
    report.notes.append(
        f"The file draws its own random numbers, in {len(names)} places. Each draw's distribution "
        "was tested, and then both sides were given the same numbers."
    )
    if case.trace.has_made_up_seeds:
        report.notes.append(
            "TensorFlow's own draws can't be repeated, so the file was compared with the export's "
            "record of the model and not with `predict`. Those of keras.random can."
        )


def _drawn(trace: Trace, inputs: Sequence[np.ndarray]) -> dict[Tap, np.ndarray]:
    taps = {tensor: tap for tap, tensor in trace.taps.items() if tap.kind in OPS}
    found = {}

    def watch(tensor: Tensor, value: TfTensor) -> None:
        if tensor in taps:
            found[taps[tensor]] = np.asarray(value)

    replay(trace.graph, inputs, watch=watch)
    return found


def _test_distributions(
    copy: Copy, pairing: Pairing, names: Mapping[Tap, str], inputs: Sequence[np.ndarray]
) -> None:
    """Kolmogorov and Smirnov's test, and that no two draws and no two runs are the same."""
    runs = [pairing.guarded(copy.run, inputs) for _ in range(2)]
    fewest = max(min(x.size for x in runs[0].values()), 1)
    runs += [pairing.guarded(copy.run, inputs) for _ in range(min(_NUMBERS // fewest, _MOST_RUNS))]
    series = []
    for tap, name in names.items():
        each = [run[name].ravel()[: _NUMBERS // 2] for run in runs]
        series.append(numbers := np.concatenate(each)[: 2 * _NUMBERS])
        if not (count := len(numbers)):
            continue
        gap = np.abs(_CDF[tap.kind](np.sort(numbers)) - (np.arange(count) + 0.5) / count).max()
        if not gap <= _LIMIT / math.sqrt(count):
            raise Finding(f"The file's draw {name!r} doesn't have the {tap.kind} distribution.")
        if np.array_equal(each[0], each[1]):
            raise Finding(f"The file's draw {name!r} is the same in every run.")
    if any(a.size and np.array_equal(a, b) for a, b in itertools.combinations(series, 2)):
        raise Finding("Two of the file's draws give the same numbers.")
