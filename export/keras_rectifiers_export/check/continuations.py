"""The episodes for a step of generation. The right logits come from the model without a cache."""

import itertools
from collections.abc import Iterator, Sequence
from typing import final

import numpy as np

from .. import progress
from ..capture.replay import Rejected, replay
from ..capture.sources.cached import CachedStep
from ..errors import gist
from ..inputs.samples import Sample
from ..inputs.subject import Subject
from ..interface import Interface
from .difference import Difference, allowance
from .episodes import Answerer, Episode, Kind, Step
from .explain import Explanation
from .oracle import Oracle
from .policy import Policy
from .reference import Reference

_CHUNKS = (7, 1, 1, 3, 1)  # A prompt, and then the tokens of each step.
_MOST_TOKENS, _MOST_ROWS = 64, 8  # Of a text in the sample, and in a batch of them.


@final
class Continuations(Reference):
    """`whole` is the model without a cache, which takes token ids and their mask."""

    def __init__(self, subject: Subject, interface: Interface, whole: Subject) -> None:
        super().__init__(subject, interface)
        self._whole, self._oracle = whole, Oracle(whole)
        self._trace = subject.traces.for_any_size()
        self._order = [x.name for x in whole.signature.inputs]
        backbone = subject.source.model.backbone
        longest = getattr(backbone, "max_sequence_length", None) or _MOST_TOKENS
        self._longest = min(longest, _MOST_TOKENS)
        rng = np.random.default_rng(0)
        ids = rng.integers(0, backbone.vocabulary_size, (2, min(sum(_CHUNKS), longest)))
        if subject.sample:
            start = self._texts(subject.sample.groups[0])[0][: ids.shape[1]]
            ids[0, : len(start)] = start
        logits = self._logits(ids, np.ones_like(ids))
        self._steps = list(self._continued(ids, logits))
        alone = list(itertools.islice(self._continued(ids[1:], logits[1:]), 2))
        self.first, self.generated = self._steps[0], [Episode(self._steps), Episode(alone)]

    def kept_steps(self) -> list[Step]:
        return self._steps

    def _logits(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        by_name = {"token_ids": ids, "padding_mask": mask}
        inputs = [by_name[name].astype("int32") for name in self._order]
        try:
            return self._oracle.step(Kind.SAMPLE, "", inputs).expected[0]
        except Rejected as error:
            raise self._whole.cannot_run(error) from error

    def _step(
        self,
        kind: Kind,
        label: str,
        ids: np.ndarray,
        past: list[np.ndarray] | None,
        expected: list[np.ndarray],
    ) -> Step:
        past = past or self._no_past(len(ids))
        return Step(kind, label, [ids], past, expected, Answerer.MODEL, lambda: self._trace)

    def _no_past(self, rows: int) -> list[np.ndarray]:
        return [x.start.repeat(rows, axis=0) for x in self.interface.carried]

    def _continued(self, ids: np.ndarray, logits: np.ndarray) -> Iterator[Step]:
        """A prompt and the steps after it. The cache that they should give is the record's."""
        source = self.subject.source
        assert isinstance(source, CachedStep)
        past = self._no_past(len(ids))
        ends = [end for end in itertools.accumulate(_CHUNKS) if end < ids.shape[1]]
        for start, end in itertools.pairwise([0, *ends, ids.shape[1]]):
            new, right = ids[:, start:end], logits[:, end - 1 : end]
            try:
                own, *present = replay(self._trace.graph, [new, *past])
            except Rejected as error:
                raise source.refusal(gist(error)) from error
            label = "steps after it" if start else "a prompt"
            step = self._step(Kind.ORDINARY, label, new, past, [right, *present])
            difference = Difference(right, own, allowance(right, Policy()))
            explanation = Explanation(step, [(self._trace.graph.outputs[0], difference)], Policy())
            explanation.allow_for_rounding(is_from_the_record=False)
            if difference:
                how = difference.describe("`call_with_cache`")
                raise source.refusal(f"it doesn't give the logits that the model does: {how}.")
            yield step
            past = present

    def _texts(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each row's real tokens. A row that has none gets its first."""
        ids, mask = (arrays[self._order.index(name)] for name in ("token_ids", "padding_mask"))
        rows = zip(ids.astype("int64"), mask.astype(bool), strict=True)
        return [(row[real] if real.any() else row[:1])[: self._longest] for row, real in rows]

    def _prompts(self, sample: Sample) -> Iterator[np.ndarray]:
        """A batch has no padding, so texts of like length are cut to the shortest."""
        for arrays in sample.groups:
            texts = sorted(self._texts(arrays), key=len)
            for start in range(0, len(texts), _MOST_ROWS):
                batch = texts[start : start + _MOST_ROWS]
                yield np.stack([text[: len(batch[0])] for text in batch])

    def unanswered(self, part: Sample) -> Iterator[Episode]:
        for ids in self._prompts(part):
            yield Episode([self._step(Kind.SAMPLE, "", ids, None, [])])

    def sample_episodes(self, part: Sample | None = None) -> Iterator[Episode]:
        """With only the logits, after a part of each text, since its end is too easy to predict."""
        sample, done = part or self.subject.sample or Sample([]), 0
        # All batches have one shape, which saves tracing the model again.
        shape = (_MOST_ROWS, max(2 * self._longest // 3, 1))
        for ids in self._prompts(sample):
            rows, length = len(ids), max(2 * ids.shape[1] // 3, 1)
            padded, mask = np.zeros(shape, int), np.zeros(shape, int)
            padded[:rows, :length], mask[:, :length] = ids[:, :length], 1
            right = self._logits(padded, mask)[:rows, length - 1 : length].copy()
            label = f"sample of {sample.examples}"
            yield Episode([self._step(Kind.SAMPLE, label, ids[:, :length], None, [right])])
            done += rows
            progress.advance(f"{done:,} of {sample.examples:,} examples")
