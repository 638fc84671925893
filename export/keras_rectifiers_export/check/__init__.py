"""Checking a file against its Keras model. Nothing here imports the conversion or the rewrites."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..capture.state import starting_values
from ..findings import Finding
from ..inputs.subject import Subject
from ..report import Report
from . import compare, diagnosis, draws, quality, runners, streams
from .cases import Case, Kind
from .exact import ExactCheck, note_case
from .generation import reference_for
from .pairing import Pairing
from .policy import Policy
from .reference import Reference

__all__ = ["Policy", "Reference", "Verdict", "check", "reference_for"]


class Verdict(NamedTuple):
    """A quantized file's `excess` is how far its rounding is above what a search aims for."""

    report: Report
    finding: Finding | None
    excess: float = 0.0


def check(
    reference: Reference,
    path: Path,
    policy: Policy,
    channels_first: Collection[str] = (),
    held_out: Sequence[Case] | None = None,
) -> Verdict:
    """A quantized file is judged on `held_out`, or else on the whole sample."""
    kind = "SavedModel" if path.is_dir() else "ONNX"
    report = Report(str(path), kind, notes=_notes_on(reference.subject))
    failure, excess = None, 0.0
    try:
        with contextlib.ExitStack() as stack:
            file = runners.open_file(path)
            stack.callback(file.release)  # Windows can't move a file that is mapped.
            report.inputs, report.outputs = file.inputs, file.outputs
            report.dtype, report.opset = file.dtype, file.opset
            original = _ask_the_model(reference)
            first = reference.cases[0].trace
            report.state = reference.subject.state_names(first)
            report.initial_state = starting_values(first.state)
            if reference.subject.random:
                draws.check_and_take_over(reference, file, report)
            pairing = Pairing(reference, file, channels_first or file.channels_first)
            if pairing.renamed:
                mapping = ", ".join(f"{old!r} is {new!r}" for old, new in pairing.renamed.items())
                report.notes.append(f"In the file, the input {mapping}.")
            if policy.dtype == "int8":
                limits = _judge_quantized(reference, pairing, policy, report, held_out)
                excess = max(limit.excess for limit in limits)
                if broken := [limit.complaint for limit in limits if not limit.is_met]:
                    raise Finding(broken[0])
            else:
                ExactCheck(reference, pairing, policy, report).run()
                if first.state:
                    streams.check(reference, pairing, policy, report)
                if original is not reference.cases[0]:
                    _measure_distance(original, reference, pairing, report)
    except Finding as finding:
        failure = finding.with_traceback(None)  # Its frames would keep the file mapped.
        report.failures.append(finding.with_advice(""))
    if report.failures and report.dtype and policy.dtype is None:
        report.notes += diagnosis.coarser_file(reference, report.dtype)
    return Verdict(report, failure, excess)


def _notes_on(subject: Subject) -> list[str]:
    notes, preprocessor = [], subject.source.preprocessor
    if preprocessor is not None and subject.signature.raw:
        notes.append(
            f"The file includes the preprocessor {preprocessor.name!r}, as `predict` does."
        )
    elif preprocessor is not None:
        notes.append(
            f"The file starts after the preprocessor {preprocessor.name!r}, at what that returns."
        )
    if subject.sample and subject.sample.note:
        notes.append(subject.sample.note)
    return notes


def _ask_the_model(reference: Reference) -> Case:
    """The first case as the untouched model answers it. The record has to agree."""
    first = reference.cases[0]
    if first.trace.has_made_up_seeds:
        return first
    original = first if first.is_predicted else reference.oracle.as_it_is(first)
    reference.oracle.require_agreement(original, reference.output_names)
    return original


def _measure_distance(
    original: Case, reference: Reference, pairing: Pairing, report: Report
) -> None:
    pairs = zip(original.expected, pairing.run(original.inputs), strict=True)
    gap = max(float(compare.distance(*pair).max(initial=0)) for pair in pairs)
    report.distance_from_original = gap
    report.notes.append(
        f"The model computes in {' and '.join(reference.subject.source.half_types)} and the file "
        f"in {report.dtype}. It was checked against the model run in float32, and is {gap:.1e} "
        "from the model as it is."
    )


def _judge_quantized(
    reference: Reference,
    pairing: Pairing,
    policy: Policy,
    report: Report,
    cases: Iterable[Case] | None,
) -> list[quality.Limit]:
    def answered(cases: Iterable[Case]) -> Iterator[tuple[Case, list[np.ndarray]]]:
        for case in cases:
            note_case(case, reference, report)
            yield case, pairing.run(case.inputs)

    answers = answered(reference.sample_cases() if cases is None else cases)
    names, objective = reference.output_names, reference.subject.source.objective
    limits = quality.judge(answers, names, objective, policy.rtol, report)
    # Its ranges come from real data, so on other inputs it only has to run.
    list(answered(case for case in reference.cases if case.kind is Kind.ORDINARY))
    return limits
