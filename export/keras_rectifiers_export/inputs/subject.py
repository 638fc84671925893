"""What is to be exported: a model, the inputs that it takes, and the user's sample of them."""

import contextlib
from dataclasses import dataclass
from typing import Any

from keras_rectifiers.data.reading import has_equal_rows

from ..aliases import Model
from ..capture.sources import Source, source_of
from ..capture.trace import LOCK, Trace
from ..capture.traces import Traces
from ..errors import ExportError, UsageError, gist
from .samples import Sample
from .signature import Signature, output_names, resolve


@dataclass(frozen=True)
class Subject:
    """Inputs and outputs are flat lists everywhere, in the signature's order."""

    source: Source
    signature: Signature
    sample: Sample | None
    traces: Traces
    random: bool

    @classmethod
    def of(
        cls,
        model: Model,
        sample: Any = None,
        input_signature: Any = None,
        across: bool = False,
        random: bool = False,
    ) -> "Subject":
        """With `across`, the sample has to stand for the whole of a dataset.

        Without `random`, tracing refuses a model that draws random numbers.
        """
        with LOCK:
            source = source_of(model)
            signature, fitted = resolve(source, sample, input_signature, across)
        traces = Traces(source, signature.inputs, signature.pack, signature.raw, random)
        if input_signature is None and _has_state_by_row(source, signature, traces):
            signature = signature.with_batch(signature.declared_batch)
            traces = Traces(source, signature.inputs, signature.pack, signature.raw, random)
        return cls(source, signature, fitted, traces, random)

    def output_names(self, trace: Trace) -> list[str]:
        return output_names(self.source, trace.structure, self.signature)

    def cannot_run(self, rejection: BaseException) -> UsageError:
        """The error for a model that refuses its sample, or without one, whatever it is given."""
        if self.sample is None:
            return needs_a_sample(rejection)
        message = f"Keras can't run the model on the sample: {gist(rejection)}"
        if not all(map(has_equal_rows, self.sample.groups)):
            message += " The sample has a different number of examples for each input."
        return UsageError(message)


def _has_state_by_row(source: Source, signature: Signature, traces: Traces) -> bool:
    """Whether the batch size of a Sequential, which is usually incidental, is its state's."""
    batch = signature.declared_batch
    if not source.has_incidental_batch or batch is None or signature.inputs[0].shape[0] == batch:
        return False
    with contextlib.suppress(ExportError):  # The stage that needs this trace says why it fails.
        return any(x.start.shape[:1] == (batch,) for x in traces.for_any_size().state)
    return False


def needs_a_sample(rejection: BaseException | None) -> UsageError:
    why = f" ({gist(rejection)})" if rejection else ""
    return UsageError(f"Give a sample: Keras can't run this model on generated inputs{why}.")
