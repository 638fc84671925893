"""The inputs to check on, with Keras's answers: the user's sample, and seeded ones."""

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from keras_rectifiers.data.reading import has_equal_rows

from ..capture.replay import Rejected
from ..errors import ExportError, UsageError, gist
from ..inputs import axes, size_branches
from ..inputs.axes import BATCH, Sizes
from ..inputs.domains import domains
from ..inputs.samples import Sample
from ..inputs.sizes import MODEST_WORK, InputSizes, peak_of, run_record
from ..inputs.subject import needs_a_sample
from .cases import Case, Kind
from .generate import Style, Values
from .oracle import Oracle

_INPUT_ELEMENTS_PER_SAMPLE_BATCH = 2**20
_INPUT_ELEMENTS_PER_GENERATED_BATCH = 2**13
_MOST_WORK = 2**28
_MOST_UNROLLED_OPS = 3000
_LONG = 301


class Reference:
    """Keras's answers to a set of inputs, which any number of files can be held against.

    Attributes:
        cases: The generated cases, after the sample's first batch. The first is the model's own.
        has_empty_inputs: Whether an empty input is the usual case, and no edge.
    """

    has_empty_inputs = False

    def __init__(self, model: InputSizes) -> None:
        self.sizes, self.subject, self.oracle = model, model.subject, Oracle(model.subject)
        self._specs, self._base, sample = model.inputs, model.sizes, model.subject.sample
        self._has_batch = model.shares_rows and BATCH in self._base
        self._rejection: Rejected | None = None
        try:
            self._smallest = self.subject.traces.at(axes.shapes(self._specs, self._base))
        except Rejected as error:
            raise (self._refused(error) if sample else needs_a_sample(error)) from error
        self.cases = list(itertools.islice(self.sample_cases(), 1))
        seen = sample.groups[0] if sample else [None] * len(self._specs)
        self._values = [
            Values(spec.dtype, domain, None if x is None or not x.size else x[:256], seed)
            for seed, (spec, domain, x) in enumerate(
                zip(self._specs, domains(self._smallest.graph), seen, strict=True)
            )
        ]
        for case in filter(None, self._generate()):
            self.cases.append(case)
        if not self.cases:
            raise needs_a_sample(self._rejection)
        self.output_names = self.subject.output_names(self._smallest)

    def batches(self, arrays: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """A group of the sample, cut so that no tensor inside the model gets very large."""
        total, fixed = len(arrays[0]), {spec.shape[0] for spec in self._specs}
        parts: Iterable[np.ndarray | slice] = [slice(None)]
        if has_equal_rows(arrays) and all(isinstance(n, str) for n in fixed):
            # Two sizes at most, which saves tracing again.
            parts = np.array_split(np.arange(total), math.ceil(total / self._rows_at_once(arrays)))
        elif has_equal_rows(arrays) and len(fixed) == 1 and isinstance(size := fixed.pop(), int):
            parts = np.arange(math.ceil(total / size) * size).reshape(-1, size) % total
        return ([array[rows] for array in arrays] for rows in parts)

    def _rows_at_once(self, arrays: Sequence[np.ndarray]) -> int:
        known = axes.shapes(self._specs, self._base)
        pairs = zip(arrays, known, strict=True)
        growth = max(x[:1].size / (math.prod(shape[1:]) or 1) for x, shape in pairs)
        # Attention grows with the square of a length.
        peak = self._smallest.peak / known[0][0] * max(growth, 1) ** 2
        by_input = _INPUT_ELEMENTS_PER_SAMPLE_BATCH / (sum(x[:1].size for x in arrays) or 1)
        return max(int(min(256, by_input, MODEST_WORK / peak)), 1)

    def sample_cases(self, part: Sample | None = None) -> Iterator[Case]:
        """The whole sample, or a part of it, a batch at a time."""
        sample = part or self.subject.sample or Sample([])
        label = f"sample of {sample.examples}"
        for arrays in sample.groups:
            left = len(arrays[0])
            try:
                for batch in self.batches(arrays):
                    case, left = self.oracle.case(Kind.SAMPLE, label, batch), left - len(batch[0])
                    yield dataclasses.replace(case, repeats=max(-left, 0))
            except Rejected as error:
                if len(batch[0]) >= len(arrays[0]) or self.sizes.shares_rows:
                    raise self._refused(error) from error
                try:  # One input's rows may point at another's, as a graph's edges do.
                    yield self.oracle.case(Kind.SAMPLE, label, arrays)
                except Rejected as whole:
                    raise self._refused(whole) from whole

    def _refused(self, error: Rejected) -> UsageError:
        message = f"Keras can't run the model on the sample: {gist(error)}"
        if self.subject.sample and not all(map(has_equal_rows, self.subject.sample.groups)):
            message += " The sample has a different number of examples for each input."
        return UsageError(message)

    def all_cases(self) -> Iterator[Case]:
        yield from self.cases
        sample = self.subject.sample
        if sample and (len(sample.groups) > 1 or sample.examples > self.cases[0].rows):
            yield from itertools.islice(self.sample_cases(), 1, None)

    def replayed(self, kind: Kind, label: str, inputs: list[np.ndarray], gain: float = 1.0) -> Case:
        """A case with the record's answer. May be `Rejected`."""
        trace = self.subject.traces.at(tuple(x.shape for x in inputs))
        outputs = run_record(trace, inputs, is_made_up=kind is not Kind.SAMPLE)
        return Case(kind, label, inputs, outputs, lambda: trace, gain=gain)

    def _with_rows(self, sizes: Sizes, rows: int) -> dict[str, int]:
        return {**sizes, BATCH: rows} if self._has_batch else dict(sizes)

    def _generate(self) -> Iterator[Case | None]:
        base, shapes = self._base, axes.shapes(self._specs, self._base)
        probe = [
            copy.deepcopy(v).draw(s, "ordinary") for v, s in zip(self._values, shapes, strict=True)
        ]
        row_work = max(self._smallest.work, peak_of(self._smallest, probe))
        per_row = sum(math.prod(shape[1:]) for shape in shapes) or 1
        rows = min(_INPUT_ELEMENTS_PER_GENERATED_BATCH // per_row, MODEST_WORK // row_work, 64)
        many = self._with_rows(base, max(rows, 1) + 1)
        first = self._case(None, many)
        yield first
        many = many if first else base
        if self._has_batch:
            yield self._case(None, base)
        for name, options in self._other_sizes():
            affordable = filter(self._is_affordable, options)
            yield next(filter(None, (self._case(f"another {name}", s) for s in affordable)), None)
        for team in self._teams():  # `predict` takes no empty batch.
            sizes = self._with_rows(base | dict.fromkeys(team, 0), 2)
            yield self._case("an empty axis", sizes, Kind.EMPTY)
        yield from map(self._at_turning_point, self.sizes.turning_points())
        styles: dict[Style, str] = {
            "edges": "table ends and compared constants",
            "negative": "negative integers",
            "missing": "NaN",
        }
        for style, label in styles.items():
            if any(values.has(style) for values in self._values):
                yield self._case(label, many, Kind.UNUSUAL, style)
        pairs = zip(self._values, shapes, strict=True)
        needed = max(math.ceil((v.rows or 0) / (math.prod(shape[1:]) or 1)) for v, shape in pairs)
        if needed and needed * row_work <= MODEST_WORK:
            sizes = self._with_rows(base, max(needed, many.get(BATCH, 0)))
            yield self._case("every row of a table", sizes, Kind.UNUSUAL, "every row")
        for gain in (10, 100, 10_000) if any(values.is_real for values in self._values) else ():
            yield self._case(f"values ×{gain}", many if rows else base, Kind.UNUSUAL, gain=gain)

    def _teams(self) -> list[list[str]]:
        """The dynamic axes but a shared batch. Neighbours, such as a height and a width, part."""
        names = [name for name in self._base if name != BATCH or not self._has_batch]
        return [team for team in (names[::2], names[1::2]) if team]

    def _other_sizes(self) -> Iterator[tuple[str, list[dict[str, int]]]]:
        """Sizes to try, each with others for a model that refuses it. Their number is fixed."""
        base, teams = self._base, self._teams()

        def sized(team: Iterable[str], size: int | None, factor: float = 1) -> dict[str, int]:
            return base | {name: size or max(int(base[name] * factor), 1) for name in team}

        for team in teams:
            label, size = ", ".join(team[:3]), base[team[0]]
            odd = size + 3 if size % 2 == 0 else size + 2
            short = [sized(team, n) for n in (1, size // 2 or 2)]
            near = [sized(team, odd), sized(team, None, 2), sized(team, size - 1)]
            for options in (short, near):
                yield label, [self._with_rows(sizes, n) for n in (2, 1) for sizes in options]
            # A Python loop over the axis makes the trace itself grow.
            generated = (case for case in self.cases if case.is_generated)
            counts = [len(list(case.trace.graph.all_ops())) for case in generated]
            per_step = (max(counts, default=0) - min(counts, default=0)) / size
            long = (_LONG, 256, 128, 64, 32) if size < 200 else (size + 1, 150)
            cheap = (n for n in long if n * self._smallest.work <= _MOST_WORK * size)
            yield label, [sized(team, n) for n in cheap if n * per_step <= _MOST_UNROLLED_OPS]
        for lengths in ((2, 3), (7, 6)) if teams else ():
            sizes = {name: n for team, n in zip(teams, lengths, strict=False) for name in team}
            yield ", ".join(list(sizes)[:3]), [base | sizes]

    def _is_affordable(self, sizes: Sizes, most: int = MODEST_WORK) -> bool:
        with contextlib.suppress(Rejected):
            trace = self.subject.traces.at(axes.shapes(self._specs, sizes))
            return trace.peak <= max(most, 2 * self._smallest.peak) and trace.work <= _MOST_WORK
        return False

    def _at_turning_point(self, point: size_branches.Point) -> Case | None:
        if self._is_affordable(point.sizes, MODEST_WORK if point.is_guess else 8 * MODEST_WORK):
            return self._case("a size that the model's code tests", point.sizes)
        if point.is_guess:
            return None
        raise ExportError(
            "The model's Python code takes another path for inputs of shape "
            f"{list(axes.shapes(self._specs, point.sizes))}, which are too large to check. "
            f"{size_branches.ADVICE}"
        )

    def _case(
        self,
        label: str | None,
        sizes: Sizes,
        kind: Kind = Kind.ORDINARY,
        style: Style = "ordinary",
        gain: float = 1.0,
    ) -> Case | None:
        shapes = axes.shapes(self._specs, sizes)
        label = label or f"batch of {shapes[0][0]}"
        retry = style == "ordinary" and not all(values.is_real for values in self._values)
        for attempt in (style, "tame")[: 1 + retry]:
            inputs = [v.draw(s, attempt, gain) for v, s in zip(self._values, shapes, strict=True)]
            try:
                case = self.replayed(kind, label, inputs, gain)
                return case if self.cases else self.oracle.case(kind, label, inputs)
            except Rejected as error:
                self._rejection = error
                if error.position < 0:  # The shapes were refused, whatever the values.
                    break
        return None
