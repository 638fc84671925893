"""Checking a file that carries state, on several chunks in a row."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..findings import Finding
from ..report import Report
from . import compare
from .cases import Case
from .pairing import Pairing
from .policy import Policy, is_float
from .reference import Reference

_CHUNKS = 5


def check(reference: Reference, pairing: Pairing, policy: Policy, report: Report) -> None:
    """Keras and the file each carry their own state. Raises a `Finding` if they part."""
    state = reference.cases[0].trace.state
    count, names = len(reference.output_names), [*reference.output_names, *report.state]
    ours = theirs = [x.start for x in state]
    chunks = itertools.cycle(case for case in reference.cases if case.is_ordinary)
    for number, chunk in enumerate(itertools.islice(chunks, _CHUNKS), 1):
        case = reference.oracle.continued(chunk, ours)
        actual = pairing.run_from(theirs, chunk.inputs)
        if _first_wrong(case, actual, policy):
            # The allowance is for one chunk's rounding, so the earlier ones' has to go.
            actual = pairing.run_from(ours, chunk.inputs)
            if wrong := _first_wrong(case, actual, policy):
                name, how = names[wrong[0]], wrong[1].describe()
                raise Finding(f"In chunk {number} of a stream, the output {name!r} differs: {how}.")
        ours, theirs = case.expected[count:], actual[count:]
    report.cases.append(f"{_CHUNKS} chunks in a row")


def _first_wrong(
    case: Case, actual: Sequence[np.ndarray], policy: Policy
) -> tuple[int, compare.Difference] | None:
    def allowed(y: np.ndarray) -> object:
        if policy.is_explicit and is_float(y):
            return policy.explicit_allowance(y.dtype.name, compare.magnitude(y))
        return compare.allowance(y, policy)

    pairs = zip(case.expected, actual, strict=True)
    found = [compare.Difference(ours, theirs, allowed(ours)) for ours, theirs in pairs]
    if any(found):
        tensors = list(zip(case.trace.graph.outputs, found, strict=True))
        compare.unexplained(case, tensors, policy, not policy.is_explicit)
    return next(((index, wrong) for index, wrong in enumerate(found) if wrong), None)
