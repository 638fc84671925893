"""What a comparison can't say for itself: why it failed, or that passing would mean nothing."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from ..aliases import TfTensor
from ..capture.record import Tensor
from ..capture.replay import Rejected, replay
from ..capture.trace import Trace, place
from ..errors import ExportError
from ..findings import Fault, Finding
from ..inputs.size_branches import depends_on_size
from ..inputs.subject import Subject
from . import compare
from .cases import Case, Kind
from .policy import LIMITS, Policy, is_float
from .reference import Reference
from .undefined import rows_with_nan


def require_numbers(reference: Reference) -> None:
    """NaN agrees with NaN, so a model that gives nothing else would pass with any file."""

    def is_all_nan(y: np.ndarray) -> bool:
        return is_float(y) and bool(np.isnan(y).all())

    first, cases = reference.cases[0], (c for c in reference.cases if c.kind is not Kind.EMPTY)
    outputs = zip(*(case.expected for case in cases), strict=True)
    hopeless = any(all(map(is_all_nan, answers)) and answers[0].size for answers in outputs)
    # An argmax, or a comparison, makes a number of a NaN.
    weights = (x.value for x in first.trace.graph.read_tensors() if x.dtype.is_floating)
    has_nan = any(w is not None and tf.reduce_any(tf.math.is_nan(w)) for w in weights)
    if hopeless or (has_nan and all(rows_with_nan(case)[0].all() for case in reference.cases)):
        raise Finding(
            f"The model gives only NaN, from {place(rows_with_nan(first)[1])} on.",
            "If its training diverged, load an earlier checkpoint. If it needs particular "
            "inputs, give a sample of them.",
            Fault.MODEL,
        )


def size_branch(subject: Subject, case: Case) -> str:
    """The explanation, if the model traced for any size isn't the model traced for this one."""

    def taps(trace: Trace) -> dict[Any, np.ndarray]:
        wanted, values = set(trace.taps.values()), {}

        def watch(tensor: Tensor, value: TfTensor) -> None:
            if tensor in wanted:
                values[tensor] = np.asarray(value)

        outputs: list[np.ndarray] = []
        with contextlib.suppress(Rejected):
            outputs = replay(trace.graph, case.inputs, watch=watch)
        found: dict[Any, np.ndarray] = {
            tap: values[y] for tap, y in trace.taps.items() if y in values
        }
        return found | dict(enumerate(outputs))

    try:
        general = subject.traces.for_any_size()
    except ExportError:
        return ""
    for_any, for_this = taps(general), taps(case.trace)
    for key, ours in for_this.items():
        theirs = for_any.get(key)
        if theirs is None and not isinstance(key, int) and key not in general.taps:
            continue
        if (
            theirs is None
            or ours.shape != theirs.shape
            or (compare.distance(ours, theirs) > 1e-4 * compare.magnitude(ours)).any()
        ):
            layer = None if isinstance(key, int) else subject.source.path_of(key.layer)
            return depends_on_size(layer)
    return ""


def unresponsive(reference: Reference, policy: Policy) -> list[str]:
    """The outputs to which no two examples give values that the check could tell apart."""

    def responds(index: int) -> bool:
        first_of_shape: dict[tuple[int, ...], np.ndarray] = {}
        for case in (case for case in reference.cases if case.kind is not Kind.EMPTY):
            output = case.expected[index]
            allowed = (
                policy.explicit_allowance(output.dtype.name, compare.magnitude(output))
                if is_float(output)
                else 0
            )
            for row in output if output.shape[:1] == (case.rows,) else [output]:
                row = np.asarray(row, output.dtype)
                gap = compare.distance(first_of_shape.setdefault(row.shape, row), row)
                if (gap[np.isfinite(gap)] > allowed if is_float(row) else gap > 0).any():
                    return True
        return False

    return [name for index, name in enumerate(reference.output_names) if not responds(index)]


def coarser_file(reference: Reference, dtype: str) -> list[str]:
    """A note for a file that failed, if it was never meant to have the model's precision."""
    own = {y.dtype.name for y in reference.cases[0].expected if is_float(y)} or {"float32"}
    order = [*LIMITS, "int8"]
    if order.index(dtype) <= max(map(order.index, own)):
        return []
    needs = " and a sample" if dtype == "int8" else ""
    return [
        f"The file's weights are {dtype}, and it was held to the model's own precision. If that "
        f'is meant, verify it with dtype="{dtype}"{needs} (--dtype {dtype} on the command line).'
    ]
