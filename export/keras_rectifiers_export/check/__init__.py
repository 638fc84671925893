"""Checking a file against its Keras model. Nothing here imports the converter or the rewrites."""

import contextlib
import itertools
from pathlib import Path

import numpy as np

from ..report import Report, TensorInfo
from ..signature import BATCH
from ..source import HALF_TYPES, Source
from . import cases, compare, files, locate, rounding
from .cases import Case
from .pairing import Mismatch, Pairing


class Check:
    """Keras's answers to a set of inputs, ready to hold a file against."""

    def __init__(self, source: Source, rtol: float | None, atol: float | None) -> None:
        self.source, self.rtol, self.atol = source, rtol, atol
        with source.in_float32():
            self._rest_of_sample = cases.from_sample(source)
            self.cases = [*itertools.islice(self._rest_of_sample, 1)]
            self.cases += cases.Generator(source).cases()

    def describe_outputs(self, traced_shapes: list[tuple[int | None, ...]]) -> list[TensorInfo]:
        """The outputs, with a first axis that follows the inputs' named `batch` as theirs is."""
        outputs = []
        for index, name in enumerate(self.source.output_names):
            example = self.cases[0].expected[index]
            sizes = traced_shapes[index] or (None,) * example.ndim
            shape = [f"{name}_{axis}" if n is None else n for axis, n in enumerate(sizes)]
            batched = all(case.expected[index].shape[:1] == (case.rows,) for case in self.cases)
            if batched and sizes[0] is None:
                shape[0] = BATCH
            outputs.append(TensorInfo(name, tuple(shape), example.dtype.name))
        return outputs

    def run(self, path: Path) -> Report:
        report = Report(str(path), "SavedModel" if path.is_dir() else "ONNX")
        try:
            file = files.open_file(path)
            report.inputs, report.outputs = file.inputs, file.outputs
            report.dtype, report.opset = file.dtype, file.opset
            pairing = Pairing(self.source, file)
            with self.source.in_float32():
                self._compare_all(pairing, report)
            if report.passed and self.source.half_types:
                self._measure_original(pairing, report)
            if file.dtype in HALF_TYPES:
                report.notes.append(
                    f"The file uses {file.dtype}, and was checked to that precision."
                )
        except (files.Unloadable, Mismatch) as error:
            report.failures.append(str(error))
        return report

    def _tolerance(self, pairing: Pairing) -> compare.Tolerance:
        dtype = pairing.file.dtype
        if dtype == "float64" and any(y.dtype == np.float32 for y in self.cases[0].expected):
            dtype = "float32"
        return compare.Tolerance(
            dtype,
            rtol=rounding.LIMITS[dtype][0] if self.rtol is None else self.rtol,
            atol=self.atol or 0.0,
            allow_for_rounding=self.rtol is None and self.atol is None,
            ordinary_scales=[compare.magnitude(y) for y in self.cases[0].expected],
            sigmoid_outputs=[
                y.name in pairing.file.sigmoid_outputs and dtype != "float64"
                for y in pairing.outputs
            ],
        )

    def _compare_all(self, pairing: Pairing, report: Report) -> None:
        tolerance = self._tolerance(pairing)
        # Half types overflow inside a layer, where we can't see it, on all but modest inputs.
        usable = [c for c in self.cases if c.gain <= 10 or tolerance.dtype != "float16"]
        for case in itertools.chain(usable, self._rest_of_sample):
            actual = pairing.run(case.inputs)
            for name, ours, theirs in zip(
                self.source.output_names, case.expected, actual, strict=True
            ):
                if ours.shape != np.shape(theirs):
                    raise Mismatch(
                        f"The output {name!r} has shape {list(np.shape(theirs))} in the file and "
                        f"{list(ours.shape)} in Keras ({case.label})."
                    )
            if case.label not in report.cases:
                report.cases.append(case.label)
            differences = compare.compare(self.source, case, actual, tolerance)
            for index, difference in enumerate(differences):
                error = float(difference.error.max(initial=0))
                if case.gain == 1 or difference.wrong.any():
                    scaled = error / (tolerance.scale(index, difference.expected) or 1)
                    report.max_abs_error = max(report.max_abs_error, error)
                    report.max_scaled_error = max(report.max_scaled_error, scaled)
            for index, difference in enumerate(differences):
                if difference.wrong.any():
                    raise Mismatch(self._explain(pairing, case, index, difference, tolerance))
        self._note_unresponsive(usable, tolerance, report)

    def _explain(
        self,
        pairing: Pairing,
        case: Case,
        index: int,
        difference: compare.Difference,
        tolerance: compare.Tolerance,
    ) -> str:
        worst = np.argmax(np.where(difference.wrong, difference.error, 0))
        at = np.unravel_index(worst, difference.error.shape)
        message = (
            f"The output {self.source.output_names[index]!r} differs ({case.label}): at "
            f"{list(map(int, at))} Keras gives {difference.expected[at]!s} and the file "
            f"{difference.actual[at]!s}, where {difference.allowed[at]:.1e} is allowed."
        )
        if pairing.file.format != "ONNX":
            return message
        inputs = case.inputs
        batch = pairing.file.inputs[0].shape[:1]
        if batch and isinstance(batch[0], int):
            inputs = [np.resize(x, (batch[0], *x.shape[1:])) for x in inputs]
        elif difference.error.shape[:1] == (case.rows,) and sum(x.size for x in inputs) > 2**16:
            inputs = [x[at[0] : at[0] + 1] for x in inputs]  # Every tensor is held at once.
        # The verdict stands whether or not a broken file lets itself be taken apart.
        with contextlib.suppress(Exception):
            if layer := locate.first_divergence(self.source, pairing, inputs, tolerance.rtol):
                message += f" The first layer whose output diverges is {layer!r}."
        return message

    def _note_unresponsive(
        self, usable: list[Case], tolerance: compare.Tolerance, report: Report
    ) -> None:
        still = [
            name
            for index, name in enumerate(self.source.output_names)
            if not _responds(usable, index, tolerance)
        ]
        report.inconclusive = len(still) == len(self.source.output_names)
        if still:
            report.notes.append(
                f"The check is inconclusive for {', '.join(map(repr, still))}: Keras's output "
                "doesn't respond to the input, so a wrong file could pass. Is the model trained?"
            )

    def _measure_original(self, pairing: Pairing, report: Report) -> None:
        inputs = self.cases[0].inputs
        pairs = zip(self.source.run(inputs), pairing.run(inputs), strict=True)
        gap = max(float(compare.distance(*pair).max(initial=0)) for pair in pairs)
        report.distance_from_original = gap
        report.notes.append(
            f"The model computes in {' and '.join(self.source.half_types)} and the file in "
            f"{report.dtype}. It was checked against the model run in float32, and is {gap:.1e} "
            "from the model as it is."
        )


def _responds(usable: list[Case], index: int, tolerance: compare.Tolerance) -> bool:
    """Whether any two examples give this output values that the check could tell apart."""
    first_of_shape: dict[tuple[int, ...], np.ndarray] = {}
    for case in usable:
        output = case.expected[index]
        allowed = tolerance.allowed(index, output)
        for row in output if output.shape[:1] == (case.rows,) else [output]:
            row = np.asarray(row)
            if compare.is_float(row) and not np.isfinite(row).any():
                continue
            gap = compare.distance(first_of_shape.setdefault(row.shape, row), row)
            gap = gap[np.isfinite(gap)] if compare.is_float(row) else gap
            if (gap > allowed).any():
                return True
    return False
