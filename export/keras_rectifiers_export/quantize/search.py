"""Searching for the fewest layers to keep in float32, so that an 8-bit file meets its limit."""

import gc
import math
import statistics
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import RemoveUnusedNodesPass

from keras_rectifiers.data.reading import has_equal_rows

from .. import progress
from ..check import Policy, Reference, check, layers, runners
from ..check.pairing import Pairing
from ..errors import ExportError, UsageError, gist
from ..inputs.samples import Sample
from ..inputs.subject import Subject
from ..report import Report
from ..write import onnx_file
from . import quantizer
from .bias_correction import channel_means, correct_biases
from .sensitivity import Switchboard

_MOST_CALIBRATION_ROWS = 512
_MOST_PROBES = 16


def require_a_sample(subject: Subject) -> None:
    if subject.sample is None or not all(part.groups for part in _split(subject.sample)):
        raise UsageError(
            'dtype="int8" needs a sample of real inputs (--sample on the command line), with at '
            "least two examples and best a few hundred: half set the ranges, and half judge "
            "the file."
        )


def _split(sample: Sample) -> tuple[Sample, Sample]:
    """Every other row calibrates, so a sample sorted by class has all classes on both sides."""
    calibration: list[list[np.ndarray]] = []
    held_out, seen = calibration.copy(), 0
    stride = 2 * math.ceil(sample.examples / (2 * _MOST_CALIBRATION_ROWS))
    for arrays in sample.groups:
        if not has_equal_rows(arrays):  # It can't be cut, so it counts as one example.
            (held_out if seen % 2 else calibration).append(arrays)
            seen += 1
            continue
        chosen = (seen + np.arange(len(arrays[0]))) % stride == 0
        seen += len(chosen)
        calibration += [[array[chosen] for array in arrays]] if chosen.any() else []
        held_out += [[array[~chosen] for array in arrays]] if not chosen.all() else []
    return Sample(calibration), Sample(held_out)


def quantize(
    reference: Reference,
    exact: Path,
    target: Path,
    policy: Policy,
    channels_first: Collection[str],
    layer_of: Mapping[str, str],
) -> Report:
    """Write `target`. The report fails if no choice of layers meets the limit.

    `layer_of` has the layer of each node of `exact`, by the node's name.
    """
    calibration, held_out = _split(reference.subject.sample or Sample([]))
    cases = list(reference.sample_cases(held_out))
    original = runners.OnnxFile(exact)
    pairing = Pairing(reference, original, channels_first)
    graph = original.read().graph
    is_static, nodes = quantizer.candidates(graph)
    feeds = [
        pairing.feed(inputs) for group in calibration.groups for inputs in reference.batches(group)
    ]
    weighted = {layer_of[n.name] for n in nodes if n.op_type in quantizer.WITH_WEIGHTS}
    if not weighted:
        raise ExportError(
            "The model has no Dense, convolution or Embedding weights that onnxruntime could "
            'quantize. Leave out dtype="int8".'
        )
    means = _input_means(original, nodes, [_probe(feed, pairing) for feed in feeds[:_MOST_PROBES]])
    spared: list[str] = []
    harm: dict[str, float] = {}
    while True:
        chosen = [node for node in nodes if layer_of[node.name] not in spared]
        chosen = quantizer.with_followers(graph, chosen) if is_static else chosen
        _write(exact, target, chosen, means, feeds if is_static else None, original.metadata)
        report = check(reference, target, policy, channels_first, cases).report
        if report.passed or not report.output_errors:
            break
        harm = harm or _harm(original, nodes, layer_of, is_static, _probe(feeds[0], pairing))
        ranked = sorted(set(harm).difference(spared), key=lambda name: (-harm[name], name))
        ranked.remove(next(name for name in reversed(ranked) if name in weighted))  # One stays.
        if not ranked:
            break
        # Independent errors add in their squares.
        left = np.cumsum([harm[name] for name in reversed(ranked)])[::-1]
        allowed = left[0] * (policy.int8_limit / report.max_scaled_error) ** 2
        spared += ranked[: max(int((left > allowed).sum()), 1 + len(spared) // 4)]
    report.dtype, report.float32_layers = "int8", spared
    kind = (
        f"static, calibrated on {calibration.examples} other examples" if is_static else "dynamic"
    )
    report.notes.append(f"The quantization is {kind}.")
    if report.output_errors and not report.passed:
        report.failures[-1] += (
            ' That is with all but one layer in float32. Raise rtol, or leave out dtype="int8".'
        )
    if report.passed:
        feed = pairing.feed(cases[0].inputs)
        report.size, report.float32_size = (_size(path) for path in (target, exact))
        report.seconds, report.float32_seconds = _times([runners.OnnxFile(target), original], feed)
    original.release()
    gc.collect()  # Graphs are cycles that keep their weights mapped, and Windows can't move those.
    return report


def _probe(feed: Mapping[str, np.ndarray], pairing: Pairing) -> dict[str, np.ndarray]:
    """A few rows, since they run once for each layer."""
    if not has_equal_rows(list(feed.values())):
        return dict(feed)
    rows = pairing.fixed_batch or min(2**19 // sum(x[:1].size for x in feed.values()) or 1, 32)
    return {name: x[:rows] for name, x in feed.items()}


def _input_means(
    exact: runners.OnnxFile, nodes: Sequence[onnx.NodeProto], feeds: Sequence[quantizer.Feed]
) -> dict[str, np.ndarray]:
    products = [node for node in nodes if node.op_type in ("Conv", "MatMul")]
    copy, found = layers.Copy(exact, [node.input[0] for node in products]), []
    for feed in feeds:
        values = {**feed, **copy.run(feed)}
        found.append([channel_means(node.op_type, values[node.input[0]]) for node in products])
    return {node.name: np.mean(seen, axis=0) for node, *seen in zip(products, *found, strict=True)}


def _write(
    exact: Path,
    target: Path,
    nodes: Sequence[onnx.NodeProto],
    means: Mapping[str, np.ndarray],
    feeds: Sequence[quantizer.Feed] | None,
    metadata: Mapping[str, str],
) -> None:
    corrected, draft = target.with_name("corrected.onnx"), target.with_name("quantized.onnx")
    model = ir.load(exact)
    correct_biases(model, {node.name for node in nodes}, means)
    RemoveUnusedNodesPass()(model)
    ir.save(model, corrected)
    draft.with_name(f"{draft.name}.data").unlink(missing_ok=True)  # It would be appended to.
    try:
        with progress.quiet_libraries():
            quantizer.quantize(corrected, draft, nodes, feeds)
    except Exception as error:
        raise ExportError(
            f'onnxruntime can\'t quantize the model: {gist(error)} Leave out dtype="int8".'
        ) from error
    model = ir.external_data.load_to_model(ir.load(draft))
    quantizer.shield_float_layers(model)
    model.metadata_props.clear()
    used = {node.domain for node in model.graph.all_nodes()}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    onnx_file.save(model, target, metadata)


def _harm(
    exact: runners.OnnxFile,
    nodes: Sequence[onnx.NodeProto],
    layer_of: Mapping[str, str],
    is_static: bool,
    feed: Mapping[str, np.ndarray],
) -> dict[str, float]:
    """By layer: the squared relative error that the outputs get when it alone is quantized."""
    model = exact.read()
    board = Switchboard(
        model, {n.name: layer_of[n.name] for n in nodes}, is_static, exact.path.parent
    )
    # Labels hardly move on a few rows, so then the last quantized layer is compared.
    names = [y.name for y in exact.outputs if "float" in y.dtype] or [nodes[-1].output[0]]
    listed = {y.name for y in model.graph.output}
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in names if name not in listed
    )
    session = exact.session_for(model)
    before = session.run(names, {**feed, **board.feed(None)})

    def error(a: np.ndarray, b: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(np.mean(np.square(a - b)) / np.var(a), posinf=1e30))

    return {
        layer: max(map(error, before, session.run(names, {**feed, **board.feed(layer)})))
        for layer in board.layers
    }


def _size(path: Path) -> int:
    tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    data = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return sum(file.stat().st_size for file in (path, *map(path.with_name, data)))


def _times(both: Sequence[runners.OnnxFile], feed: dict[str, np.ndarray]) -> list[float]:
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
