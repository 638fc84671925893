"""The cases for a step of generation. The right logits come from the model without a cache."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..capture.replay import Rejected, replay
from ..capture.sources.cached import CachedStep
from ..errors import UsageError, gist
from ..inputs import axes
from ..inputs.cached import CachedSubject
from ..inputs.samples import Sample
from ..inputs.sizes import InputSizes
from . import compare
from .cases import Case, Kind
from .oracle import Oracle
from .policy import Policy
from .reference import Reference

_CHUNKS = (7, 1, 1, 3, 1)  # A prompt, and then the tokens of each step.
_MOST_TOKENS, _MOST_ROWS = 64, 8  # Of a text in the sample, and in a batch of them.


def reference_for(sizes: InputSizes) -> Reference:
    return Generation(sizes) if isinstance(sizes.subject, CachedSubject) else Reference(sizes)


class Generation(Reference):
    has_empty_inputs = True

    def __init__(self, model: InputSizes) -> None:
        assert isinstance(model.subject, CachedSubject)
        self.sizes, self.subject, self.oracle = model, model.subject, Oracle(model.subject)
        self._whole, self._trace = model.subject.whole, model.subject.traces.for_any_size()
        self._without_cache = Oracle(self._whole)
        self._order = [x.name for x in self._whole.signature.inputs]
        self.output_names = self.subject.output_names(self._trace)
        backbone = self.subject.source.model.backbone
        longest = getattr(backbone, "max_sequence_length", None) or _MOST_TOKENS
        self._longest = min(longest, _MOST_TOKENS)
        rng = np.random.default_rng(0)
        ids = rng.integers(0, backbone.vocabulary_size, (2, min(sum(_CHUNKS), longest)))
        if self.subject.sample:
            start = self._texts(self.subject.sample.groups[0])[0][: ids.shape[1]]
            ids[0, : len(start)] = start
        self.cases = list(self._steps(ids))

    def _logits(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        inputs = [{"token_ids": ids, "padding_mask": mask}[name] for name in self._order]
        try:
            case = self._without_cache.case(Kind.SAMPLE, "", [x.astype("int32") for x in inputs])
        except Rejected as error:
            raise UsageError(f"Keras can't run the model on the sample: {gist(error)}") from error
        return case.expected[0]

    def _no_past(self, rows: int) -> list[np.ndarray]:
        sizes = {axes.BATCH: rows, "past_length": 0}
        return [np.zeros(shape, "float32") for shape in axes.shapes(self.sizes.inputs[1:], sizes)]

    def _steps(self, ids: np.ndarray) -> Iterator[Case]:
        source = self.subject.source
        assert isinstance(source, CachedStep)
        logits, past = self._logits(ids, np.ones_like(ids)), self._no_past(len(ids))
        ends = [end for end in itertools.accumulate(_CHUNKS) if end < ids.shape[1]]
        for start, end in itertools.pairwise([0, *ends, ids.shape[1]]):
            inputs, right = [ids[:, start:end], *past], logits[:, end - 1 : end]
            try:
                own, *past = replay(self._trace.graph, inputs)
            except Rejected as error:
                raise source.refusal(gist(error)) from error
            label = "steps after it" if start else "a prompt"
            case = Case(Kind.ORDINARY, label, inputs, [right, *past], lambda: self._trace, True)
            difference = compare.Difference(right, own, compare.allowance(right, Policy()))
            if compare.unexplained(case, [(self._trace.graph.outputs[0], difference)], Policy()):
                how = difference.describe("`call_with_cache`")
                raise source.refusal(f"it doesn't give the logits that the model does: {how}.")
            yield case

    def all_cases(self) -> Iterator[Case]:
        return iter(self.cases)

    def replayed(self, kind: Kind, label: str, inputs: list[np.ndarray], gain: float = 1.0) -> Case:
        return Case(kind, label, inputs, replay(self._trace.graph, inputs), lambda: self._trace)

    def _texts(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each row's real tokens. A row that has none gets its first."""
        ids, mask = (arrays[self._order.index(name)] for name in ("token_ids", "padding_mask"))
        rows = zip(ids.astype("int64"), mask.astype(bool), strict=True)
        return [(row[real] if real.any() else row[:1])[: self._longest] for row, real in rows]

    def batches(self, arrays: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Prompts. A batch has no padding, so texts of like length are cut to the shortest."""
        texts = sorted(self._texts(arrays), key=len)
        for start in range(0, len(texts), _MOST_ROWS):
            batch = texts[start : start + _MOST_ROWS]
            ids = np.stack([text[: len(batch[0])] for text in batch])
            yield [ids, *self._no_past(len(ids))]

    def sample_cases(self, part: Sample | None = None) -> Iterator[Case]:
        """With only the logits, after a part of each text, since its end is too easy to predict."""
        sample = part or self.subject.sample or Sample([])
        for ids, *past in (batch for group in sample.groups for batch in self.batches(group)):
            ids = ids[:, : max(2 * ids.shape[1] // 3, 1)]
            # All batches have one shape, which saves tracing the model again.
            shape = (_MOST_ROWS, max(2 * self._longest // 3, 1))
            padded, mask = np.zeros(shape, int), np.zeros(shape, int)
            padded[: len(ids), : ids.shape[1]], mask[:, : ids.shape[1]] = ids, 1
            right = self._logits(padded, mask)[: len(ids), ids.shape[1] - 1 : ids.shape[1]].copy()
            label = f"sample of {sample.examples}"
            yield Case(Kind.SAMPLE, label, [ids, *past], [right], lambda: self._trace, True)
