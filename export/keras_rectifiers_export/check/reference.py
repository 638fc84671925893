"""The inputs to check on, with Keras's answers: the user's sample, and seeded ones."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..capture import Capture, axes, needs_a_sample
from ..capture.domains import domains
from ..capture.replay import Rejected
from ..capture.signature import BATCH, Sample
from ..capture.trace import Trace
from ..errors import ExportError, UsageError, gist
from .values import Style, Values

_INPUT_ELEMENTS_PER_SAMPLE_BATCH = 2**20
_INPUT_ELEMENTS_PER_GENERATED_BATCH = 2**13
# A case's work is the number of values that its layers give.
MODEST_WORK = 2**23
_MOST_WORK = 2**28
_MOST_UNROLLED_OPS = 3000
_LONG = 301


@dataclass(frozen=True)
class Case:
    """One batch with Keras's outputs for it. `gain` is its size relative to ordinary inputs."""

    label: str
    inputs: list[np.ndarray]
    trace: Trace
    expected: list[np.ndarray]
    generated: bool = True
    gain: float = 1.0

    @property
    def rows(self) -> int:
        return len(self.inputs[0])

    @property
    def work(self) -> int:
        return work_of(self.trace)

    def __str__(self) -> str:
        return f"{self.label}, shape {', '.join(str(list(x.shape)) for x in self.inputs[:4])}"


def work_of(trace: Trace) -> int:
    return sum(tensor.size for tensor in set(trace.taps.values()))


class Reference:
    """Keras's answers to a set of inputs, which any number of files can be held against."""

    def __init__(self, capture: Capture) -> None:
        self.capture, self._specs = capture, capture.inputs
        self._base = axes.sizes_of(self._specs, axes.shapes(self._specs, capture.sizes))
        self._rejection: Rejected | None = None
        self.cases = list(itertools.islice(self.sample_cases(), 1))
        try:
            single = capture.trace_at(axes.shapes(self._specs, self._base))
        except Rejected as error:  # It may need more than one example.
            single = self.cases[0].trace if self.cases else self._any_trace(error)
        seen = [None] * len(self._specs) if capture.sample is None else capture.sample[0]
        self._values = [
            Values(spec.dtype, domain, None if x is None else x[:256], seed)
            for seed, (spec, domain, x) in enumerate(
                zip(self._specs, domains(single.graph), seen, strict=True)
            )
        ]
        self._row_work = max(work_of(single), 1)
        for case in filter(None, self._generate()):
            self.cases.append(case)
        if not self.cases:
            raise needs_a_sample(self._rejection)
        self.output_names = capture.output_names(self.cases[0].trace)
        self._require_predict_to_agree(self.cases[0])

    def _any_trace(self, error: Rejected) -> Trace:
        with contextlib.suppress(Rejected):
            return self.capture.trace_at(axes.shapes(self._specs, self._base | {BATCH: 2}))
        raise needs_a_sample(error)

    def batches(self, sample: Sample) -> Iterator[list[np.ndarray]]:
        for arrays in sample:
            total, fixed = len(arrays[0]), self._specs[0].shape[0]
            per_row = sum(array[:1].size for array in arrays)
            most = min(256, _INPUT_ELEMENTS_PER_SAMPLE_BATCH // per_row or 1)
            if isinstance(fixed, int):
                parts = np.arange(math.ceil(total / fixed) * fixed).reshape(-1, fixed) % total
            else:  # Two sizes at most, which saves tracing again.
                parts = np.array_split(np.arange(total), math.ceil(total / most))  # type: ignore[assignment]
            yield from ([array[rows] for array in arrays] for rows in parts)

    def sample_cases(self, part: Sample | None = None) -> Iterator[Case]:
        """The whole sample, or a part of it, a batch at a time."""
        sample = part or self.capture.sample or []
        label = f"sample of {sum(len(arrays[0]) for arrays in sample)}"
        for inputs in self.batches(sample):
            try:
                yield self.answer(label, inputs, generated=False)
            except Rejected as error:
                message = f"Keras can't run the model on the sample: {gist(error)}"
                raise UsageError(message) from error

    def all_cases(self) -> Iterator[Case]:
        yield from self.cases
        if self.capture.sample and sum(len(a[0]) for a in self.capture.sample) > self.cases[0].rows:
            yield from itertools.islice(self.sample_cases(), 1, None)

    def answer(
        self, label: str, inputs: list[np.ndarray], generated: bool, gain: float = 1.0
    ) -> Case:
        trace = self.capture.trace_at(tuple(x.shape for x in inputs))
        return Case(label, inputs, trace, self.capture.run(trace, inputs), generated, gain)

    def _generate(self) -> Iterator[Case | None]:
        per_row = sum(math.prod(shape[1:]) for shape in axes.shapes(self._specs, self._base))
        rows = min(
            _INPUT_ELEMENTS_PER_GENERATED_BATCH // per_row, MODEST_WORK // self._row_work, 64
        )
        many = self._base | {BATCH: max(rows, 1) + 1}
        yield self._case("batch", many)
        if BATCH in self._base:
            yield self._case("batch", self._base)
        for name, options in self._other_sizes():
            yield next(filter(None, (self._case(f"another {name}", s) for s in options)), None)
        for sizes in self.capture.turning_points():
            yield self._at_turning_point(sizes)
        styles: dict[Style, str] = {
            "edges": "table ends and compared constants",
            "negative": "negative integers",
            "missing": "NaN",
        }
        for style, label in styles.items():
            if any(values.has(style) for values in self._values):
                yield self._case(label, many, style)
        needed = max(
            math.ceil((values.rows or 0) / math.prod(shape[1:]))
            for values, shape in zip(
                self._values, axes.shapes(self._specs, self._base), strict=True
            )
        )
        if needed and needed * self._row_work <= MODEST_WORK:
            yield self._case(
                "every row of a table", self._base | {BATCH: max(needed, many[BATCH])}, "every row"
            )
        if any(values.is_real for values in self._values):
            sizes = many if rows else self._base
            yield from (self._case(f"values ×{g}", sizes, gain=g) for g in (10, 100, 10_000))

    def _other_sizes(self) -> Iterator[tuple[str, list[dict[str, int]]]]:
        """Sizes to try, each with others for a model that refuses it. Their number is fixed."""
        names, base = axes.names(self._specs), self._base
        # Neighbours, such as a height and a width, take turns.
        teams = [team for team in (names[::2], names[1::2]) if team]

        def sized(team: Iterable[str], size: int | None, factor: float = 1) -> dict[str, int]:
            return base | {name: size or max(int(base[name] * factor), 1) for name in team}

        for team in teams:
            label, size = ", ".join(team[:3]), base[team[0]]
            odd = size + 3 if size % 2 == 0 else size + 2
            yield label, [sized(team, n) | {BATCH: 2} for n in (1, size // 2 or 2)]
            yield (
                label,
                [
                    s | {BATCH: 2}
                    for s in (sized(team, odd), sized(team, None, 2), sized(team, size - 1))
                ],
            )
            # A Python loop over the axis makes the trace itself grow.
            counts = [len(list(case.trace.graph.all_ops())) for case in self.cases]
            per_step = (max(counts, default=0) - min(counts, default=0)) / size
            long = (_LONG, 256, 128, 64, 32) if size < 200 else (size + 1, 150)
            affordable = (n for n in long if n * self._row_work <= _MOST_WORK * size)
            yield label, [sized(team, n) for n in affordable if n * per_step <= _MOST_UNROLLED_OPS]
        if names:
            for first, second in ((2, 3), (7, 6)):
                yield (
                    ", ".join(names[:3]),
                    [sized(names, first) | dict.fromkeys(names[1::2], second)],
                )

    def _at_turning_point(self, sizes: dict[str, int]) -> Case | None:
        with contextlib.suppress(Rejected):
            shapes = axes.shapes(self._specs, sizes)
            if work_of(self.capture.trace_at(shapes)) + sum(map(math.prod, shapes)) > _MOST_WORK:
                raise ExportError(
                    f"The model's Python code takes another path for inputs of shape "
                    f"{list(shapes)}, which are too large to check. Fix the sizes with "
                    "input_signature (--input on the command line)."
                )
        return self._case("a size that the model's code tests", sizes)

    def _case(
        self, label: str, sizes: axes.Sizes, style: Style = "ordinary", gain: float = 1.0
    ) -> Case | None:
        shapes = axes.shapes(self._specs, sizes)
        label = f"batch of {shapes[0][0]}" if label == "batch" else label
        retry = style == "ordinary" and not all(values.is_real for values in self._values)
        for attempt in (style, "tame")[: 1 + retry]:
            pairs = zip(self._values, shapes, strict=True)
            try:
                return self.answer(label, [v.draw(s, attempt, gain) for v, s in pairs], True, gain)
            except Rejected as error:
                self._rejection = error
                if error.position < 0:  # The shapes were refused, whatever the values.
                    break
        return None

    def _require_predict_to_agree(self, case: Case) -> None:
        """`predict` makes batches of its own, so it is given at most one."""
        inputs = [x[:2] for x in case.inputs] if BATCH in self._base else case.inputs
        actual = self.capture.own_predict(inputs)
        if actual is None:
            return
        expected = self.answer(case.label, inputs, case.generated).expected
        if len(actual) != len(expected) or not all(map(_roughly_equal, expected, actual)):
            raise ExportError(
                "The model's class has a `predict` of its own that returns something other than "
                "its `predict_step`, and Python outside that step can't go into a file. Move "
                "those steps into `call` or `predict_step`, written with keras.ops."
            )


def _roughly_equal(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or "O" in (a.dtype.kind, b.dtype.kind):
        return np.array_equal(a, b)
    a, b = a.astype(float), b.astype(float)
    return np.allclose(a, b, 1e-3, 1e-3 * np.abs(a[np.isfinite(a)]).max(initial=0), equal_nan=True)
