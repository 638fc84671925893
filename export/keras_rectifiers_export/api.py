"""The public functions."""

import os
from collections.abc import Mapping
from typing import Any

from . import options, text_task
from . import progress as progress_display
from .aliases import Model
from .check import Policy, Reference, check, reference_for, runners
from .errors import ExportError, UsageError
from .findings import Finding
from .inputs.cached import CachedSubject, sizes_for
from .inputs.sizes import InputSizes
from .inputs.subject import Subject
from .lower.conversions import Conversions
from .onnx_export import ChannelsFirst, OnnxExport, moved_names
from .options import DEFAULT_OPSET
from .quantize import search
from .report import Report
from .write import companion, saved_model
from .write.staging import path_of, staged

StrPath = str | os.PathLike[str]


def to_onnx(
    model: Model,
    path: StrPath,
    sample: Any = None,
    *,
    input_signature: Any = None,
    opset: int = DEFAULT_OPSET,
    optimize_for: str = "cpu",
    dtype: str | None = None,
    channels_first: ChannelsFirst = False,
    metadata: Mapping[str, str] | None = None,
    conversions: Conversions | None = None,
    random: bool = False,
    cache: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
) -> Report:
    """Export `model` to an ONNX file, which is kept only if onnxruntime agrees with Keras on it.

    A keras-hub text task also gets a tokenizer beside the file, unless its sample is token ids.

    Args:
        model: A Keras model, a tf-keras model, or the folder of a SavedModel.
        sample: Example inputs: arrays nested as the model takes them, a DataFrame, strings, a
            dataset or other batches, or a .npy or .npz path. Optional if the model declares its
            inputs.
        input_signature: A `keras.InputSpec` or `tf.TensorSpec` per input, to fix or free sizes.
        optimize_for: "cpu" for the forms that are fastest on onnxruntime's CPU provider,
            "throughput" for those and Winograd's convolutions,
            "portable" for the single standard op wherever there is one, or "none" for no
            optional rewrite.
        dtype: "float32", "float16" or "int8". By default float32, or float64 for a float64 model.
        channels_first: True to give every image input and output its channels first, or the
            names of the ones to change.
        metadata: Text to store in the file, by key.
        conversions: Your own, for this call: `rule(op, layer, *inputs)` by a layer's class, or
            `rule(op, node, *inputs)` by the type of a TensorFlow op. `op` builds ONNX nodes.
        random: Keep the random draws that `predict` makes, where the model is otherwise refused.
        cache: For a keras-hub CausalLM, write one step of generation with a key-value cache.
        rtol, atol: Allow exactly `atol + rtol * scale`, where the scale is an output's largest
            magnitude, in place of the default tolerance. For int8, `rtol` limits each output's
            RMS error as a share of its spread, in place of the default limits.
        progress: Name each stage on stderr once the export has run for five seconds.

    Raises:
        ExportError: The model can't be exported, or the file failed. `path` is untouched.
    """
    options.require_valid(
        opset, optimize_for, dtype, metadata, conversions, rtol, atol, random, cache
    )
    runners.require_opset(int(opset))
    subject = Subject.of(model, sample, input_signature, dtype == "int8", random)
    policy, text = Policy(dtype, rtol, atol), None
    if text_task.takes_text(subject):
        subject, text = text_task.parted(subject, cache)
    subject = CachedSubject.around(subject) if cache else subject
    if dtype == "int8":
        search.require_a_sample(subject)
    tokenizer = text.json.encode() if text else None
    metadata = {**(metadata or {}), **companion.metadata_for(tokenizer)}
    with (
        progress_display.stages(progress) as begin,
        staged(path, folder=False, tokenizer=tokenizer) as (new, notes),
    ):
        begin("converting to ONNX")
        export = OnnxExport(subject, int(opset), optimize_for, dtype, metadata, conversions or {})
        begin("running Keras on the test inputs")
        reference = reference_for(export.sizes)
        moved = moved_names(channels_first, reference)
        exact = new.with_name("float32.onnx") if dtype == "int8" else new
        exact_policy = Policy("float32") if dtype == "int8" else policy
        report, finding, _ = export.write_checked(exact, reference, exact_policy, moved, begin)
        _require_pass(report, finding, path, _advice(exact_policy, export.advice_on(finding)))
        if dtype == "int8":
            begin("quantizing")
            checked = report
            report = search.quantize(reference, exact, new, policy, moved, export.layer_of)
            for field in ("layers_checked", "rewrites", "declined_rewrites", "onnxruntime"):
                setattr(report, field, getattr(checked, field))
            report.inconclusive |= checked.inconclusive
            report.notes = list(dict.fromkeys(checked.notes + report.notes))
            _require_pass(report, None, path, "")
    if text:
        report.tokenizer, report.tokenizer_fields = (
            str(companion.path_for(path_of(path))),
            text.fields,
        )
        report.notes += text.notes
    report.notes = notes + report.notes
    return report


def to_saved_model(
    model: Model,
    path: StrPath,
    sample: Any = None,
    *,
    input_signature: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
) -> Report:
    """Export `model` to a SavedModel folder, kept only if it reloads and agrees with Keras.

    The arguments and errors are those of `to_onnx`.
    """
    options.require_valid(rtol=rtol, atol=atol)
    subject, policy = Subject.of(model, sample, input_signature), Policy(None, rtol, atol)
    with progress_display.stages(progress) as begin, staged(path, folder=True) as (new, notes):
        begin("tracing the model")
        trace = subject.traces.for_any_size()
        saved_model.require_portable(trace)
        begin("running Keras on the test inputs")
        reference = Reference(InputSizes(subject))
        begin("writing the SavedModel")
        saved_model.save(subject, trace, new)
        begin("checking the SavedModel")
        report, finding, _ = check(reference, new, policy)
        _require_pass(report, finding, path, _advice(policy, ""))
    report.notes = notes + report.notes
    return report


def verify(
    model: Model,
    path: StrPath,
    sample: Any = None,
    *,
    input_signature: Any = None,
    dtype: str | None = None,
    channels_first: ChannelsFirst = False,
    random: bool = False,
    cache: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
) -> Report:
    """Compare any ONNX file or SavedModel with `model`. See `Report.passed` for the verdict.

    The arguments are those of `to_onnx`. The file is held to the model's own precision, or to
    that of `dtype`, which may also be "bfloat16". Raises `UsageError` if it can't be read at all.
    """
    options.require_valid(
        dtype=dtype, dtypes=options.CHECKED_DTYPES, rtol=rtol, atol=atol, random=random, cache=cache
    )
    subject = Subject.of(model, sample, input_signature, dtype == "int8", random)
    tokenizer = companion.path_for(path_of(path))
    text = None
    if text_task.takes_text(subject) and tokenizer.is_file():
        subject, text = text_task.parted(subject, cache)
    subject = CachedSubject.around(subject) if cache else subject
    if dtype == "int8" and subject.sample is None:
        raise UsageError('dtype="int8" needs a sample of real inputs to judge the file on.')
    with progress_display.stages(progress) as begin:
        begin("running Keras on the test inputs")
        reference = reference_for(sizes_for(subject))
        begin("checking the file")
        moved = moved_names(channels_first, reference)
        report = check(reference, path_of(path), Policy(dtype, rtol, atol), moved).report
    if text and tokenizer.read_bytes() != text.json.encode():
        report.failures.append(f"{tokenizer} isn't the tokenizer that the model's export writes.")
    return report


def _advice(policy: Policy, otherwise: str) -> str:
    """The way out of a failed check, where the finding has none of its own."""
    if policy.is_explicit:
        return "Raise rtol or atol, or leave both out."
    if policy.dtype == "float16":
        return 'The model needs more than float16 there: export with dtype="float32".'
    return otherwise


def _require_pass(report: Report, finding: Finding | None, path: StrPath, advice: str) -> None:
    report.path = os.fsdecode(path)
    if finding is not None:
        report.failures = [finding.with_advice(advice)]
    if not report.passed:
        reasons = " ".join(report.failures)
        raise ExportError(
            f"The export failed its check, so {path} wasn't written. {reasons}", report
        )
