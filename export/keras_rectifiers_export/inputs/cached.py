"""The inputs and outputs of one step of generation, under the names that optimum gives them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ..capture.sources.cached import CachedStep
from ..capture.trace import LOCK, Trace
from ..capture.traces import Traces
from ..errors import UsageError
from ..report import TensorInfo
from .axes import BATCH
from .signature import Signature
from .sizes import InputSizes
from .subject import Subject


@dataclass(frozen=True)
class CachedSubject(Subject):
    """Its sample is that of `whole`, the model without a cache: token ids and their mask."""

    whole: Subject

    @classmethod
    def around(cls, whole: Subject) -> "CachedSubject":
        with LOCK:
            source = CachedStep(whole.source)
        if sorted(x.name for x in whole.signature.inputs) != ["padding_mask", "token_ids"]:
            raise source.refusal("the model takes more than token ids and their mask.")
        if not all(isinstance(n, str) for x in whole.signature.inputs for n in x.shape):
            raise UsageError("With cache=True every size is free. Leave out input_signature.")
        inputs = [TensorInfo("input_ids", (BATCH, "length"), "int64")]
        for number, (heads, size) in enumerate(source.head_shapes):
            name = f"past_key_values.{number // 2}.{('key', 'value')[number % 2]}"
            inputs.append(TensorInfo(name, (BATCH, heads, "past_length", size), "float32"))
        signature = Signature([0] * len(inputs), inputs)
        traces = Traces(source, inputs, signature.pack, raw=False)
        return cls(source, signature, whole.sample, traces, False, whole)

    def output_names(self, trace: Trace) -> list[str]:
        return ["logits", *self.state_names(trace)]

    def state_names(self, trace: Trace) -> dict[str, str]:
        past = (x.name for x in self.signature.inputs[1:])
        return {name.replace("past_key_values", "present"): name for name in past}


class _CachedSizes(InputSizes):
    """These are known, so there is nothing to try out."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.inputs, self.shares_rows = subject, subject.signature.inputs, True
        self.sizes = {BATCH: 1, "length": 1, "past_length": 1}

    def output_axes(self, outputs: Sequence[TensorInfo]) -> list[TensorInfo]:
        shapes: list[tuple[int | str | None, ...]] = [(BATCH, 1, outputs[0].shape[-1])]
        shapes += [(*x.shape[:2], "total_length", x.shape[3]) for x in self.inputs[1:]]
        return [dataclasses.replace(y, shape=s) for y, s in zip(outputs, shapes, strict=True)]


def sizes_for(subject: Subject) -> InputSizes:
    return _CachedSizes(subject) if isinstance(subject, CachedSubject) else InputSizes(subject)
