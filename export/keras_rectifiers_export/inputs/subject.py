"""What is to be exported: a model, the inputs that it takes, and the user's sample of them."""

from dataclasses import dataclass
from typing import Any

from ..aliases import Model
from ..capture.sources import Source, source_of
from ..capture.trace import LOCK, Trace
from ..capture.traces import Traces
from ..errors import UsageError, gist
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
        return cls(source, signature, fitted, traces, random)

    def output_names(self, trace: Trace) -> list[str]:
        return output_names(self.source, trace.structure, self.signature)

    def state_names(self, trace: Trace) -> dict[str, str]:
        """For each output of the file that is state, the input that takes it in the next call."""
        return {state.output: state.input for state in trace.state}


def needs_a_sample(rejection: BaseException | None) -> UsageError:
    why = f" ({gist(rejection)})" if rejection else ""
    return UsageError(f"Give a sample: Keras can't run this model on generated inputs{why}.")
