"""From a verified float32 file to an 8-bit one that meets its limit, with the fewest layers spared."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from . import layer_map, progress
from .capture import Capture
from .capture.signature import Sample
from .check import Policy, Reference, check, files, inside
from .check.pairing import Pairing
from .errors import ExportError, UsageError, gist
from .optimize import quantization
from .report import Report
from .write import onnx_file

_MOST_CALIBRATION_ROWS = 512


def require_a_sample(capture: Capture) -> None:
    if capture.sample is None or sum(len(arrays[0]) for arrays in capture.sample) < 2:
        raise UsageError(
            'dtype="int8" needs a sample of real inputs (--sample on the command line), with at '
            "least two examples and best a few hundred: half set the ranges, and half judge the file."
        )


def _split(sample: Sample) -> tuple[Sample, Sample]:
    """Every other row calibrates, so that a sample sorted by class has all classes on both sides."""
    calibration, held_out, seen = [], [], 0
    stride = 2 * math.ceil(sum(len(arrays[0]) for arrays in sample) / (2 * _MOST_CALIBRATION_ROWS))
    for arrays in sample:
        chosen = (seen + np.arange(len(arrays[0]))) % stride == 0
        seen += len(chosen)
        calibration += [[array[chosen] for array in arrays]] if chosen.any() else []
        held_out += [[array[~chosen] for array in arrays]] if not chosen.all() else []
    return calibration, held_out


def quantize(
    reference: Reference, exact: Path, target: Path, policy: Policy, channels_first: Collection[str]
) -> Report:
    """Write `target`. The report fails if no choice of layers meets the limit."""
    calibration, held_out = _split(reference.capture.sample or [])
    cases = list(reference.sample_cases(held_out))
    original = files.OnnxFile(exact)
    pairing = Pairing(reference, original, channels_first)
    graph = original.read().graph
    is_static, nodes = quantization.candidates(graph)
    feeds = [pairing.feed(inputs) for inputs in reference.batches(calibration)]
    weighted = {
        quantization.layer_of(n) for n in nodes if n.op_type in ("Conv", "MatMul", "Gather")
    }
    if not weighted:
        raise ExportError(
            "The model has no Dense, convolution or Embedding weights that onnxruntime could "
            'quantize. Leave out dtype="int8".'
        )
    spared: list[str] = []
    while True:
        chosen = [node for node in nodes if quantization.layer_of(node) not in spared]
        _write(exact, target, chosen, feeds if is_static else None, original.metadata)
        report = check(reference, target, policy, channels_first, cases)
        left = weighted.difference(spared)
        if report.passed or not report.output_errors or len(left) == 1:
            break
        views = layer_map.loads(original.metadata[layer_map.KEY], reference.capture.fingerprint)
        harm = _harm(
            graph, chosen, original, files.OnnxFile(target), list(views), _probe(feeds[0], pairing)
        )
        ranked = sorted(
            {quantization.layer_of(node) for node in chosen}, key=lambda name: (-harm[name], name)
        )
        ranked.remove(next(name for name in reversed(ranked) if name in left))  # One has to stay.
        spared += ranked[: 1 + len(spared) // 2]
    report.dtype, report.float32_layers = "int8", spared
    rows = sum(len(arrays[0]) for arrays in calibration)
    kind = f"static, calibrated on {rows} other examples" if is_static else "dynamic"
    report.notes.append(f"The quantization is {kind}.")
    if report.passed:
        feed = pairing.feed(cases[0].inputs)
        report.size, report.float32_size = (_size(path) for path in (target, exact))
        report.seconds, report.float32_seconds = _times([files.OnnxFile(target), original], feed)
    return report


def _probe(feed: Mapping[str, np.ndarray], pairing: Pairing) -> dict[str, np.ndarray]:
    """A few rows, since every layer's output is held at once."""
    rows = pairing.fixed_batch or min(2**18 // sum(x[0].size for x in feed.values()) or 1, 16)
    return {name: x[:rows] for name, x in feed.items()}


def _write(
    exact: Path,
    target: Path,
    nodes: Sequence[onnx.NodeProto],
    feeds: Sequence[quantization.Feed] | None,
    metadata: Mapping[str, str],
) -> None:
    draft = target.with_name("quantized.onnx")
    try:
        with progress.quiet_libraries():
            quantization.quantize(exact, draft, nodes, feeds)
    except Exception as error:
        raise ExportError(
            f'onnxruntime can\'t quantize the model: {gist(error)} Leave out dtype="int8".'
        ) from error
    model = ir.load(draft)
    model.metadata_props.clear()
    used = {node.domain for node in model.graph.all_nodes()}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    onnx_file.save(model, target, metadata)


def _harm(
    graph: onnx.GraphProto,
    chosen: Sequence[onnx.NodeProto],
    exact: files.OnnxFile,
    quantized: files.OnnxFile,
    names: list[str],
    feed: Mapping[str, np.ndarray],
) -> Counter[str]:
    """By layer: how much the squared relative error grows from its inputs to the next comparison."""
    ours, theirs = (inside.Copy(file, names).run(feed) for file in (exact, quantized))
    is_chosen = {node.name for node in chosen}
    error: dict[str, float] = {}
    suspects: dict[str, set[str]] = {}
    harm: dict[str, float] = {}
    for node in graph.node:
        before = max((error.get(name, 0.0) for name in node.input), default=0.0)
        layers = set().union(*(suspects.get(name, ()) for name in node.input))
        layers |= {quantization.layer_of(node)} if node.name in is_chosen else set()
        for name in node.output:
            error[name], suspects[name] = before, layers
            if (
                name in theirs
                and ours[name].dtype.kind == "f"
                and ours[name].shape == theirs[name].shape
            ):
                error[name], suspects[name] = _squared_error(ours[name], theirs[name]), set()
                for layer in layers:
                    harm[layer] = max(harm.get(layer, 0.0), error[name] - before)
    return Counter(harm)


def _squared_error(exact: np.ndarray, other: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        a, b = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in (exact, other))
        return float(np.square(a - b).sum() / max(np.square(a - a.mean()).sum(), 1e-30))


def _size(path: Path) -> int:
    tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    data = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return sum(file.stat().st_size for file in (path, *map(path.with_name, data)))


def _times(both: Sequence[files.OnnxFile], feed: dict[str, np.ndarray]) -> list[float]:
    """Median seconds for one batch. The files take turns, so that drift hits them alike."""
    times: list[list[float]] = [[] for _ in both]
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # In the other's turn.
    sessions = [
        onnxruntime.InferenceSession(file.path, options, ["CPUExecutionProvider"]) for file in both
    ]
    start = time.perf_counter()
    while len(times[0]) < 4 or (len(times[0]) < 50 and time.perf_counter() - start < 0.5):
        for session, seconds in zip(sessions, times, strict=True):
            before = time.perf_counter()
            session.run(None, feed)
            seconds.append(time.perf_counter() - before)
    return [statistics.median(seconds[1:]) for seconds in times]
