"""Searching for the fewest layers to keep in float32, so that an 8-bit file meets its limit."""

import gc
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ..check import Policy, Reference, Verdict, check, runners
from ..check.pairing import Pairing
from ..errors import ExportError, UsageError
from ..graph.values import operands
from ..inputs.samples import Sample
from ..inputs.subject import Subject
from ..report import Report
from ..write import onnx_file
from . import calibration, convolutions, equalization, products, sensitivity
from .bias_correction import correct_biases
from .calibration import Feed
from .nodes import Nodes


def require_a_sample(subject: Subject) -> None:
    if subject.sample is None or not all(p.groups for p in calibration.split(subject.sample)):
        raise UsageError(
            'dtype="int8" needs a sample of real inputs (--sample on the command line), with at '
            "least two examples and best a thousand: some set the ranges, and the others judge "
            "the file."
        )


class _Quantizer:
    """Writes a float32 file again with any choice of its layers in 8 bits.

    Attributes:
        layer_of: The layer of each node that can be quantized.
        weighted: Those of the layers that have weights.
    """

    def __init__(
        self,
        exact: runners.OnnxFile,
        layer_of: Mapping[str, str],
        feeds: Sequence[Feed],
        probes: Sequence[Feed],
    ) -> None:
        self._exact, self._feeds, graph = exact, feeds, ir.load(exact.path).graph
        static = convolutions.candidates(graph)
        self.has_fixed_ranges = bool(static)
        self.layer_of = {str(node.name): layer_of[str(node.name)] for node in static}
        convs = [node for node in static if node.op_type == "Conv"]
        self.weighted = {self.layer_of[str(node.name)] for node in convs}
        owners: dict[ir.Value, str] = {}  # The readers of one matrix go together.
        inputs = {str(node.name): (str(operands(node)[0].name), 1) for node in convs}
        for node in graph:
            if weights := products.weights_of(node):
                name = str(node.name)
                self.layer_of[name] = owners.setdefault(weights, layer_of[name])
                inputs |= (
                    {name: (str(operands(node)[0].name), -1)} if node.op_type == "MatMul" else {}
                )
        self.weighted |= set(owners.values())
        if not self.weighted:
            raise ExportError(
                "The model has no Dense, convolution or Embedding weights that could be "
                'quantized. Leave out dtype="int8".'
            )
        seen = calibration.observe(exact, inputs, probes)
        self.plan = products.Plan(graph, seen)
        self._shifts = self.plan.bias_shifts | {
            str(node.name): convolutions.bias_shift(node, seen[str(node.name)].mean)
            for node in convs
        }

    def write(self, target: Path, spared: Collection[str]) -> None:
        names = {name for name, layer in self.layer_of.items() if layer not in spared}
        model = ir.load(self._exact.path)
        correct_biases(model, {name: x for name, x in self._shifts.items() if name in names})
        RemoveUnusedNodesPass()(model)
        if static := convolutions.with_followers(model.graph, names):
            model = convolutions.quantize(model, static, self._feeds, target.parent)
        writer = products.Writer(self.plan)
        for node in list(model.graph):
            if node.name in names and node.name in self.plan.rounded:
                add = Nodes(model, node)
                add.replace(node, writer.write(add, node))
        convolutions.shield_float_layers(model)
        RemoveUnusedNodesPass()(model)
        model.metadata_props.clear()
        onnx_file.save(ir.external_data.load_to_model(model), target, self._exact.metadata)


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
    known, held_out = calibration.split(reference.subject.sample or Sample([]))
    cases = list(reference.sample_cases(held_out))
    original = runners.OnnxFile(exact)
    original.release()
    pairing = Pairing(reference, original, channels_first)
    feeds = [pairing.feed(inputs) for group in known.groups for inputs in reference.batches(group)]
    probes = calibration.probes(feeds, pairing.can_cut_batches)
    even = equalization.equalized(original, probes)
    quantizer = _Quantizer(even, layer_of, feeds, probes)

    def attempt(spared: Sequence[str]) -> Verdict:
        quantizer.write(target, spared)
        gc.collect()  # Graphs are cycles, which keep their weights.
        return check(reference, target, policy, channels_first, cases)

    spared: list[str] = []
    report, _, excess = attempt(spared)
    if excess > 1:
        harm = sensitivity.harm(even, quantizer.layer_of, quantizer.plan, probes[0])
        spared, (report, _, excess) = _fewest_spared(harm, quantizer.weighted, excess, attempt)
    report.dtype, report.float32_layers = "int8", spared
    kind = "static for the convolutions" if quantizer.has_fixed_ranges else "dynamic"
    report.notes.append(
        f"The quantization is {kind}, calibrated on {known.examples} other examples."
    )
    if report.examples_needed:
        size = calibration.sample_needed(report.examples_needed)
        report.notes.append(
            f"The check is inconclusive, as the sample is too small. Give about {size:,} examples."
        )
    if excess > 1 and not report.passed:
        report.failures[-1] += (
            ' That is with all but one layer in float32. Raise rtol, or leave out dtype="int8".'
        )
    if report.passed:
        feed = pairing.feed(cases[0].inputs)
        report.size, report.float32_size = (_size(path) for path in (target, exact))
        report.seconds, report.float32_seconds = _times([target, exact], feed)
    gc.collect()  # Or a graph's weights stay mapped, and Windows can't move those.
    return report


def _fewest_spared(
    harm: Mapping[str, float],
    weighted: Collection[str],
    excess: float,
    attempt: Callable[[Sequence[str]], Verdict],
) -> tuple[list[str], Verdict]:
    """The most harmful layers, as few as meet the aim. The last attempt is with those."""
    ranked = sorted(harm, key=lambda name: (-harm[name], name))
    ranked.remove(next(name for name in reversed(ranked) if name in weighted))  # One stays.
    left = np.cumsum([harm[name] for name in reversed(ranked)])[::-1]
    too_few, count = 0, 0
    while True:
        # Independent errors add in their squares.
        guess = int((left > left[count] / excess**2).sum()) if count < len(left) else 0
        too_few, count = count, min(max(guess, count + 1 + count // 4), len(ranked))
        verdict = attempt(ranked[:count])
        if (excess := verdict.excess) <= 1 or count == len(ranked):
            break
    tried = count
    while excess <= 1 and count - too_few > 1 + count // 4:  # The guess may have gone too far.
        tried = (too_few + count) // 2
        if (other := attempt(ranked[:tried])).excess > 1:
            too_few = tried
        else:
            count, verdict = tried, other
    return ranked[:count], verdict if tried == count else attempt(ranked[:count])


def _size(path: Path) -> int:
    tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    data = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return sum(file.stat().st_size for file in (path, *map(path.with_name, data)))


def _times(both: Sequence[Path], feed: dict[str, np.ndarray]) -> list[float]:
    """Median seconds for one batch. The files take turns, so that drift hits them alike."""
    times: list[list[float]] = [[] for _ in both]
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # In the other's turn.
    sessions = [
        onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"]) for file in both
    ]
    start = time.perf_counter()
    while len(times[0]) < 4 or (len(times[0]) < 50 and time.perf_counter() - start < 0.5):
        for session, seconds in zip(sessions, times, strict=True):
            before = time.perf_counter()
            session.run(None, feed)
            seconds.append(time.perf_counter() - before)
    return [statistics.median(seconds[1:]) for seconds in times]
