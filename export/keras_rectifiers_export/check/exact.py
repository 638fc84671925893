"""The check of a file that should differ from its model by rounding alone."""

import contextlib

import numpy as np

from .. import layer_map
from ..capture.replay import Rejected
from ..capture.trace import place
from ..findings import Fault, Finding
from ..inputs import axes
from ..inputs.sizes import MODEST_WORK
from ..layer_map import Tap
from ..report import Report
from . import compare, diagnosis, layers, runners
from .cases import Case, Kind
from .compare import Difference
from .excuses import Excuses
from .pairing import FailedToRun, Pairing
from .policy import Policy, is_float
from .reference import Reference


def note_case(case: Case, reference: Reference, report: Report) -> None:
    if case.label not in report.cases:
        report.cases.append(case.label)
    shapes = [x.shape for x in case.inputs]
    for name, size in axes.sizes_of(reference.sizes.inputs, shapes).items():
        report.sizes[name] = sorted({*report.sizes.get(name, ()), size})


class ExactCheck:
    """Fills in `report`, and raises a `Finding` if the file fails."""

    def __init__(
        self, reference: Reference, pairing: Pairing, policy: Policy, report: Report
    ) -> None:
        self.reference, self.pairing, self.policy, self.report = reference, pairing, policy, report
        self.subject = reference.subject
        # A float16 file overflows inside a layer, where we can't see it, on all but modest inputs.
        self.most_gain = 10 if policy.dtype == "float16" else np.inf
        note = pairing.file.metadata.get(layer_map.KEY, "")
        self.marked = layer_map.loads(note, self.subject.source.fingerprint)
        self.ordinary_scales = [compare.magnitude(y) for y in reference.cases[0].expected]

    def run(self) -> None:
        diagnosis.require_numbers(self.reference)
        excuses = self._compare_all_outputs()
        compared = self._compare_layers() if self.marked else set()
        if isinstance(file := self.pairing.file, runners.OnnxFile) and file.has_float16:
            file.run_in_true_float16()
            excuses = self._compare_all_outputs()
        self.report.layers_checked = len(compared)
        still = diagnosis.unresponsive(self.reference, self.policy)
        # The layers before an output that is flat, or saturated, have still been compared.
        self.report.inconclusive = len(still) == len(self.reference.output_names) >= len(compared)
        if still and len(compared) <= len(self.reference.output_names):
            self.report.notes.append(
                f"The check is inconclusive for {', '.join(map(repr, still))}: Keras's output "
                "doesn't respond to the input, so a wrong file could pass. Is the model trained?"
            )
        excuses.admit(self.report)
        if self.policy.dtype in ("float16", "bfloat16"):
            self.report.notes.append(
                f"The file was checked to the precision of {self.policy.dtype}."
            )

    def _compare_all_outputs(self) -> Excuses:
        excuses = Excuses()
        for case in self.reference.all_cases():
            if case.gain <= self.most_gain and (actual := self._outputs_for(case)) is not None:
                note_case(case, self.reference, self.report)
                self._compare_outputs(case, actual, excuses)
        return excuses

    def _outputs_for(self, case: Case) -> list[np.ndarray] | None:
        try:
            return self.pairing.run(case.inputs)
        except FailedToRun as error:
            if why := diagnosis.size_branch(self.subject, case):
                raise Finding(str(error), why, Fault.MODEL) from error
            if case.kind is not Kind.EMPTY:
                raise
        # Some of onnxruntime's kernels take no empty tensor. An error is no wrong answer.
        sizes = axes.sizes_of(self.reference.sizes.inputs, [x.shape for x in case.inputs])
        empty = " or ".join(repr(name) for name, size in sizes.items() if not size)
        self._note(f"The file gives an error, and no answer, if {empty} is 0.")
        return None

    def _note(self, note: str) -> None:
        if note not in self.report.notes:
            self.report.notes.append(note)

    def _compare_outputs(self, case: Case, actual: list[np.ndarray], excuses: Excuses) -> None:
        differences, scales, names = [], [], self.reference.output_names
        for ours, theirs, ordinary in zip(case.expected, actual, self.ordinary_scales, strict=True):
            scales.append(max(compare.magnitude(ours), ordinary))
            allowed = compare.allowance(ours, self.policy)
            if self.policy.is_explicit and is_float(ours):
                allowed = self.policy.explicit_allowance(ours.dtype.name, scales[-1])
            differences.append(Difference(ours, theirs, allowed))
        if not case.is_generated and any(is_float(y) and np.isnan(y).any() for y in case.expected):
            self._note("The model gives NaN on some of the sample, and the file is held to that.")
        if any(differences):
            tensors = list(zip(case.trace.graph.outputs, differences, strict=True))
            compare.unexplained(case, tensors, self.policy, not self.policy.is_explicit)
        for name, difference, scale in zip(names, differences, scales, strict=True):
            excuses.add(name, case, difference, scale)
            if difference or case.is_ordinary:
                self.report.max_abs_error = max(self.report.max_abs_error, difference.largest)
                self.report.max_scaled_error = max(
                    self.report.max_scaled_error, difference.largest / (scale or 1)
                )
        for name, wrong in zip(names, differences, strict=True):
            if wrong:
                message = f"The output {name!r} differs ({case}): {wrong.describe()}."
                if why := diagnosis.size_branch(self.subject, case):
                    raise Finding(message, why, Fault.MODEL)
                raise _in_layer(message, self._first_wrong_layer(case, wrong))

    def _modest(self, case: Case, row: int = 0) -> Case | None:
        """The case, or one row of it, since every layer's output is held at once."""
        fixed = self.pairing.fixed_batch
        is_small = case.trace.work <= MODEST_WORK or case.rows == 1 or fixed
        if (fixed in (None, case.rows) and is_small) or not self.reference.sizes.shares_rows:
            return case
        rows = np.arange(row, row + (fixed or 1)) % case.rows
        with contextlib.suppress(Rejected):
            inputs = [x[rows] for x in case.inputs]
            return self.reference.replayed(case.kind, case.label, inputs, case.gain)
        return None

    def _first_wrong_layer(self, case: Case, difference: Difference) -> str | None:
        if not isinstance(self.pairing.file, runners.OnnxFile):
            return None
        self.pairing.file.release()
        row = 0
        if difference.shape[:1] == (case.rows,) and difference.places.size:
            row = int(np.unravel_index(difference.places[0], difference.shape)[0])
        # The verdict stands whether or not a broken file lets itself be taken apart.
        with contextlib.suppress(Exception):
            case = self._modest(case, row) or case
            if self.marked:
                policy = Policy(self.policy.dtype)
                with layers.Layers(self.pairing, self.marked, policy) as comparison:
                    fault = comparison.first_fault(case)
                layer = fault[0].layer if fault else None
            else:
                layer = layers.first_missing(self.pairing, case, self.policy)
            return None if layer is None else self.subject.source.path_of(layer)
        return None

    def _cases_for_layers(self) -> list[Case]:
        """A large model is compared on one example: the sample's first, or a generated one."""
        cases = [c for c in self.reference.cases if c.gain <= self.most_gain]
        first, *others = (case for case in cases if case.kind is not Kind.EMPTY)
        small = [case for case in others if case.trace.work <= MODEST_WORK]
        is_huge = first.trace.peak > first.rows * MODEST_WORK
        return small if is_huge and small else [first, *small]

    def _compare_layers(self) -> set[int]:
        self.pairing.file.release()
        with layers.Layers(self.pairing, self.marked, self.policy) as comparison:
            for case in filter(None, map(self._modest, self._cases_for_layers())):
                if fault := comparison.first_fault(case):
                    raise self._finding(case, *fault)
        return comparison.compared

    def _finding(self, case: Case, tap: Tap, difference: Difference) -> Finding:
        layer = self.subject.source.path_of(tap.layer)
        what = "output" if tap.kind == "output" else f"input to {tap.kind}"
        message = f"In {place(layer)}, the {what} differs ({case}): {difference.describe()}."
        if why := diagnosis.size_branch(self.subject, case):
            return Finding(message, why, Fault.MODEL)
        return _in_layer(message, layer)


def _in_layer(message: str, layer: str | None) -> Finding:
    first = f" The first layer whose output diverges is {layer!r}." if layer else ""
    return Finding(message + first, layer=layer)
