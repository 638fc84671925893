"""Checking a file against its Keras model. Nothing here imports the conversion or the rewrites."""

import contextlib
import json
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from .. import layer_map
from ..capture import axes
from ..capture.replay import Rejected, replay
from ..capture.trace import place
from ..report import Report
from . import compare, diagnosis, files, inside, quality
from .compare import Difference
from .pairing import Mismatch, Pairing
from .policy import Policy, is_float
from .reference import MODEST_WORK, Case, Reference

__all__ = ["Policy", "Reference", "check"]


def check(
    reference: Reference,
    path: Path,
    policy: Policy,
    channels_first: Collection[str] = (),
    held_out: Iterable[Case] | None = None,
) -> Report:
    """The verdict on a file. A quantized one is judged on `held_out`, or else the whole sample."""
    capture = reference.capture
    report = Report(str(path), "SavedModel" if path.is_dir() else "ONNX", notes=[*capture.notes])
    try:
        file = files.open_file(path)
        report.inputs, report.outputs = file.inputs, file.outputs
        report.dtype, report.opset = file.dtype, file.opset
        pairing = Pairing(reference, file, channels_first or _declared_channels_first(file))
        if pairing.renamed:
            mapping = ", ".join(f"{old!r} is {new!r}" for old, new in pairing.renamed.items())
            report.notes.append(f"In the file, the input {mapping}.")
        if policy.dtype == "int8":
            _judge_quantized(reference, pairing, policy, report, held_out)
        else:
            _Exact(reference, pairing, policy, report).run()
    except (files.Unloadable, Mismatch) as error:
        report.failures.append(str(error))
    if report.failures and report.dtype and policy.dtype is None:
        report.notes += diagnosis.coarser_file(reference, report.dtype)
    return report


def _declared_channels_first(file: files.File) -> list[str]:
    with contextlib.suppress(ValueError, TypeError):
        return list(json.loads(file.metadata.get(layer_map.CHANNELS_FIRST_KEY, "[]")))
    return []


def _note_case(case: Case, reference: Reference, report: Report) -> None:
    if case.label not in report.cases:
        report.cases.append(case.label)
    for name, size in axes.sizes_of(
        reference.capture.inputs, [x.shape for x in case.inputs]
    ).items():
        report.sizes[name] = sorted({*report.sizes.get(name, ()), size})


def _judge_quantized(
    reference: Reference,
    pairing: Pairing,
    policy: Policy,
    report: Report,
    cases: Iterable[Case] | None,
) -> None:
    def noted(cases: Iterable[Case]) -> Iterable[Case]:
        for case in cases:
            _note_case(case, reference, report)
            yield case

    names = reference.output_names
    found = quality.measure(
        pairing, names, noted(reference.sample_cases() if cases is None else cases)
    )
    report.output_errors, report.top1_agreement = found.errors, found.agreement
    report.max_abs_error, (name, report.max_scaled_error) = found.largest, found.worst
    limit = policy.int8_limit
    if not report.max_scaled_error <= limit:
        raise Mismatch(
            f"The output {name!r} is off by {report.max_scaled_error:.3g} of its spread, where "
            f"{limit:g} is allowed."
        )
    # Its ranges come from real data, so on other inputs it only has to run.
    for case in noted(c for c in reference.cases if c.label.startswith(("batch", "another"))):
        pairing.run(case.inputs)


class _Exact:
    """The check of a file that should differ from its model by rounding alone."""

    def __init__(
        self, reference: Reference, pairing: Pairing, policy: Policy, report: Report
    ) -> None:
        self.reference, self.pairing, self.policy, self.report = reference, pairing, policy, report
        self.capture = reference.capture
        # A float16 file overflows inside a layer, where we can't see it, on all but modest inputs.
        self.most_gain = 10 if policy.dtype == "float16" else np.inf
        note = pairing.file.metadata.get(layer_map.KEY, "")
        self.views = layer_map.loads(note, self.capture.fingerprint)
        self.ordinary_scales = [compare.magnitude(y) for y in reference.cases[0].expected]

    def run(self) -> None:
        diagnosis.require_numbers(self.reference, self.policy)
        self._compare_all_outputs()
        if self.capture.half_types:
            self._measure_original()
        compared = self._compare_layers() if self.views else set()
        if isinstance(file := self.pairing.file, files.OnnxFile) and file.has_float16:
            file.run_in_true_float16()
            self._compare_all_outputs()
        self.report.layers_checked = len(compared)
        still = diagnosis.unresponsive(self.reference, self.policy)
        # The layers before an output that is flat, or saturated, have still been compared.
        self.report.inconclusive = len(still) == len(self.reference.output_names) >= len(compared)
        if still and len(compared) <= len(self.reference.output_names):
            self.report.notes.append(
                f"The check is inconclusive for {', '.join(map(repr, still))}: Keras's output "
                "doesn't respond to the input, so a wrong file could pass. Is the model trained?"
            )
        if self.policy.dtype in ("float16", "bfloat16"):
            self.report.notes.append(
                f"The file was checked to the precision of {self.policy.dtype}."
            )

    def _compare_all_outputs(self) -> None:
        for case in self.reference.all_cases():
            if case.gain <= self.most_gain:
                self._compare_outputs(case)

    def _compare_outputs(self, case: Case) -> None:
        _note_case(case, self.reference, self.report)
        try:
            actual = self.pairing.run(case.inputs)
        except Mismatch as error:
            raise Mismatch(
                f"{error} {diagnosis.size_branch(self.capture, case)}".strip()
            ) from error
        differences, scales = [], []
        outputs = zip(
            case.trace.graph.outputs, case.expected, actual, self.ordinary_scales, strict=True
        )
        for tensor, ours, theirs, ordinary in outputs:
            scales.append(max(compare.magnitude(ours), ordinary))
            allowed = compare.allowance(ours, self.policy)
            if self.policy.is_explicit and is_float(ours):
                allowed = self.policy.explicit_allowance(ours.dtype.name, scales[-1])
            differences.append(Difference(tensor, ours, theirs, allowed))
        wrong = compare.unexplained(case, differences, self.policy, not self.policy.is_explicit)
        for difference, scale in zip(differences, scales, strict=True):
            if difference or not case.generated or case.label.startswith(("batch", "another")):
                self.report.max_abs_error = max(self.report.max_abs_error, difference.largest)
                self.report.max_scaled_error = max(
                    self.report.max_scaled_error, difference.largest / (scale or 1)
                )
        if wrong:
            name = self.reference.output_names[differences.index(wrong[0])]
            why = diagnosis.size_branch(self.capture, case) or self._locate(case, wrong[0])
            raise Mismatch(f"The output {name!r} differs ({case}): {wrong[0]}. {why}".strip())

    def _modest(self, case: Case, row: int = 0) -> Case | None:
        """The case, or one row of it, since every layer's output is held at once."""
        fixed = self.pairing.fixed_batch
        if fixed in (None, case.rows) and (case.work <= MODEST_WORK or case.rows == 1 or fixed):
            return case
        rows = np.arange(row, row + (fixed or 1)) % case.rows
        with contextlib.suppress(Rejected):
            return self.reference.answer(
                case.label, [x[rows] for x in case.inputs], case.generated, case.gain
            )
        return None

    def _locate(self, case: Case, difference: Difference) -> str:
        if not isinstance(self.pairing.file, files.OnnxFile):
            return ""
        self.pairing.file.release()
        row = 0
        if difference.shape[:1] == (case.rows,) and difference.places.size:
            row = int(np.unravel_index(difference.places[0], difference.shape)[0])
        # The verdict stands whether or not a broken file lets itself be taken apart.
        with contextlib.suppress(Exception):
            case = self._modest(case, row) or case
            if self.views:
                fault = inside.Layers(
                    self.pairing, self.views, Policy(self.policy.dtype)
                ).first_fault(case)
                layer = fault[0].layer if fault else None
            else:
                layer = inside.first_missing(self.pairing, case, self.policy)
            if layer is not None and layer >= 0:
                return f"The first layer whose output diverges is {self.capture.path_of(layer)!r}."
        return ""

    def _compare_layers(self) -> set[int]:
        assert isinstance(self.pairing.file, files.OnnxFile)
        self.pairing.file.release()
        layers = inside.Layers(self.pairing, self.views, self.policy)
        cases = [case for case in self.reference.cases if case.gain <= self.most_gain]
        # A large model is compared on one example: the sample's first, or a generated one.
        for case in [c for c in cases if c is cases[0] or c.work <= MODEST_WORK]:
            if (modest := self._modest(case)) and (fault := layers.first_fault(modest)):
                tap, difference = fault
                layer = self.capture.path_of(tap.layer)
                what = "output" if tap.kind == "output" else f"input to {tap.kind}"
                why = diagnosis.size_branch(self.capture, modest)
                why = why or (
                    f"The first layer whose output diverges is {layer!r}." if layer else ""
                )
                raise Mismatch(
                    f"In {place(layer)}, the {what} differs ({modest}): {difference}. {why}".strip()
                )
        return layers.compared

    def _measure_original(self) -> None:
        inputs = self.reference.cases[0].inputs
        trace = self.capture.trace_at(tuple(x.shape for x in inputs), widen=False)
        pairs = zip(replay(trace.graph, inputs), self.pairing.run(inputs), strict=True)
        gap = max(float(compare.distance(*pair).max(initial=0)) for pair in pairs)
        self.report.distance_from_original = gap
        self.report.notes.append(
            f"The model computes in {' and '.join(self.capture.half_types)} and the file in "
            f"{self.report.dtype}. It was checked against the model run in float32, and is "
            f"{gap:.1e} from the model as it is."
        )
