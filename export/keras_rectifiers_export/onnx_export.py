"""From a model to a checked ONNX file: lower, optimize, write, check, and find who is at fault."""

import bisect
import json
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import keras
import onnx_ir as ir

from . import layer_map, options
from .capture.state import starting_values
from .capture.trace import rule_for
from .check import Policy, Reference, Verdict, check
from .errors import UsageError, gist
from .findings import Fault, Finding
from .graph.passes import Run
from .inputs.cached import sizes_for
from .inputs.subject import Subject
from .lower import conversions as own
from .lower import convert, quirks
from .lower.layers import rules_for
from .optimize.pipeline import OPTIONAL, PassFailed, optimize
from .report import Report, TensorInfo
from .write import finalize, onnx_file

ChannelsFirst = bool | str | Collection[str]


class OnnxExport:
    """Making one converts the model, so that a refusal comes before the slower stages.

    Attributes:
        layer_of: The layer of each node in the file that was written last, by the node's name.
    """

    def __init__(
        self,
        subject: Subject,
        opset: int,
        optimize_for: str,
        dtype: str | None,
        metadata: Mapping[str, str],
        conversions: own.Conversions,
    ) -> None:
        if any(
            isinstance(key, type) and isinstance(subject.source.model, key) for key in conversions
        ):
            raise UsageError(
                "A conversion applies to the layers inside a model. To convert the model's own "
                "class, export keras.Sequential([model])."
            )
        self._subject, self._opset, self._conversions = subject, opset, conversions
        self._optimize_for, self._dtype, self._metadata = optimize_for, dtype, metadata
        rules = {**rules_for(subject.source), **own.for_layers(conversions)}
        self._trace = subject.traces.for_any_size(rules)
        self.sizes = sizes_for(subject)
        carried = [(x, x.start.shape, x.start.dtype.name) for x in self._trace.state]
        self._state_inputs = [TensorInfo(x.input, shape, dtype) for x, shape, dtype in carried]
        self._state_outputs = [TensorInfo(x.output, shape, dtype) for x, shape, dtype in carried]
        self._unused: ir.Model | None = self._lowered()
        self.layer_of: dict[str, str] = {}

    def _lowered(self) -> ir.Model:
        handlers = own.for_ops(self._conversions)
        inputs = [*self.sizes.inputs, *self._state_inputs]
        return convert.lower(self._trace, inputs, self._opset, handlers)

    def write_checked(
        self,
        path: Path,
        reference: Reference,
        policy: Policy,
        moved: list[str],
        begin: Callable[[str], None],
    ) -> Verdict:
        """Write the fastest file that passes. If none does, the verdict is on the plain one."""

        def attempt(without: Collection[str]) -> Verdict:
            begin("rewriting the graph")
            run = Run(self._optimize_for, self._dtype)
            try:
                rewrites, needs = self._write(path, run, without, moved)
            except PassFailed as error:
                finding = Finding(f"It raised an error: {gist(error.__cause__ or error)}")
                return Verdict(Report(str(path), "ONNX", failures=[str(finding)]), finding)
            begin("checking the file in onnxruntime")
            report, finding_or_none, _ = check(reference, path, policy)
            report.dtype, report.onnxruntime = self._dtype or report.dtype, needs
            report.rewrites, report.declined_rewrites = rewrites, run.declined
            report.notes = run.notes + report.notes
            return Verdict(report, finding_or_none)

        verdict = attempt(())
        if verdict.finding is None or verdict.finding.kind is Fault.MODEL:
            return verdict
        plain = verdict if self._optimize_for == "none" else attempt(OPTIONAL)
        if plain.finding is not None:
            return plain
        return _without_faulty_rewrites(verdict, attempt)

    def _write(
        self, path: Path, run: Run, without: Collection[str], moved: list[str]
    ) -> tuple[dict[str, int], str]:
        """Gives the counts of the rewrites, and the oldest onnxruntime that runs the file."""
        model, self._unused, source = self._unused or self._lowered(), None, self._subject.source
        outputs = finalize.describe_outputs(model, self._subject.output_names(self._trace))
        run.notes += [*self._trace.notes, *convert.notes_on(model)]
        sides = (self.sizes.inputs, outputs)
        places = ([i for i, x in enumerate(side) if x.name in moved] for side in sides)
        finalize.move_channels_first(model, *places)
        rewrites = optimize(model, run, without)
        inputs, outputs = (
            [x.channels_first() if x.name in moved else x for x in side]
            for side in (
                self.sizes.inputs + self._state_inputs,
                self.sizes.output_axes(outputs) + self._state_outputs,
            )
        )
        needs = quirks.oldest_runtime(model)
        self.layer_of = finalize.finish(
            model, inputs, outputs, source.fingerprint, list(source.layers)
        )
        ours = {"keras_rectifiers.version": options.version(), "keras.version": keras.version()}
        ours |= {layer_map.CHANNELS_FIRST_KEY: json.dumps(moved)} if moved else {}
        if names := self._subject.state_names(self._trace):
            state = {"inputs": names, "start": starting_values(self._trace.state)}
            ours[layer_map.STATE_KEY] = json.dumps(state)
        onnx_file.save(model, path, ours | dict(self._metadata))
        return rewrites, needs

    def advice_on(self, finding: Finding | None) -> str:
        """Who is at fault for a failure that has no advice of its own, and the way out."""
        blame = "It fails without the optional rewrites, so a conversion is at fault. "
        layer = self._subject.source.layers.get((finding and finding.layer) or "")
        if layer is not None and rule_for(layer, own.for_layers(self._conversions)):
            return f"{blame}Correct your conversion for {type(layer).__name__}."
        if self._conversions:
            return f"{blame}Check those that you passed in `conversions=`."
        return (
            f"{blame}Write that step with other keras.ops, give `conversions=` a rule for it, or "
            "use to_saved_model."
        )


def _without_faulty_rewrites(
    verdict: Verdict, attempt: Callable[[Collection[str]], Verdict]
) -> Verdict:
    """The plain graph passes. Leave out the first pass after which it fails, until none does."""
    faulty: dict[str, Finding] = {}
    while verdict.finding is not None:
        left = [name for name in OPTIONAL if name not in faulty]
        if not left:
            return verdict

        def fails_after(index: int, left: list[str] = left) -> bool:
            return attempt([*faulty, *left[index + 1 :]]).finding is not None

        first = bisect.bisect_left(range(len(left) - 1), True, key=fails_after)
        faulty[left[first]] = verdict.finding
        verdict = attempt(faulty)
    for name, finding in faulty.items():
        note = f"The rewrite {name!r} was left out, so the file may be slower. With it: {finding}"
        verdict.report.notes.append(note)
        warnings.warn(note, stacklevel=4)
    return verdict


def moved_names(wanted: ChannelsFirst, reference: Reference) -> list[str]:
    """The names of the inputs and outputs whose last axis the file has second."""
    case, subject = reference.cases[0], reference.subject
    names = [*(x.name for x in subject.signature.inputs), *reference.output_names]
    ranks = {name: x.ndim for name, x in zip(names, (*case.inputs, *case.expected), strict=False)}
    if isinstance(wanted, bool):
        images = [name for name, rank in ranks.items() if rank > 3]
        if not wanted or images:
            return images if wanted and not subject.source.is_channels_first else []
    elif isinstance(wanted, Collection):
        listed = [wanted] if isinstance(wanted, str) else list(wanted)
        if all(ranks.get(name, 0) > 2 for name in listed):
            return [name for name in ranks if name in listed]
    have = ", ".join(f"{name!r} with {rank} axes" for name, rank in ranks.items())
    raise UsageError(
        "`channels_first` must be True for a model with an image input or output, or the names of "
        f"inputs and outputs with three axes or more. The model has {have}. Received: "
        f"channels_first={wanted!r}"
    )
