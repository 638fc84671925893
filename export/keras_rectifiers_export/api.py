"""The public functions."""

import os
from collections.abc import Mapping
from typing import Any

from . import progress as progress_display
from .aliases import Model
from .check import Policy, Verdict, check, runners
from .errors import ExportError, UsageError
from .job import Job
from .lower.conversions import Conversions
from .onnx_export import OnnxExport
from .options import DEFAULT_OPSET, ChannelsFirst, Request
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
    signature: str | None = None,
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
        signature: The name of one of a SavedModel's signatures, if it isn't the default one.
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
    request = Request(
        opset,
        optimize_for,
        dtype,
        channels_first,
        metadata,
        conversions,
        random,
        cache,
        rtol,
        atol,
        signature,
    )
    runners.require_opset(int(opset))
    job = Job(model, sample, input_signature, request, parts_text=True)
    _require_signatures(request, job.has_signatures)
    if request.is_int8:
        search.require_a_sample(job.subject)
    with (
        progress_display.stages(progress) as begin,
        staged(path, folder=False, tokenizer=job.tokenizer) as (new, notes),
    ):
        begin("converting to ONNX")
        export = OnnxExport(job)
        begin("running Keras on the test inputs")
        reference, policy = job.reference(), Policy.of(request)
        exact = new.with_name("float32.onnx") if request.is_int8 else new
        exact_policy = Policy("float32") if request.is_int8 else policy
        verdict = export.write_checked(exact, reference, exact_policy, begin)
        report = _passed(verdict, path, _advice(exact_policy, export.advice_on(verdict.finding)))
        if request.is_int8:
            begin("quantizing")
            verdict = search.quantize(reference, report, exact, new, policy, export.layer_of)
            report = _passed(verdict, path, 'Raise rtol, or leave out dtype="int8".')
    if job.text:
        report.tokenizer = str(companion.path_for(path_of(path)))
        report.tokenizer_fields = job.text.fields
        report.notes += job.text.notes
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
    request = Request(rtol=rtol, atol=atol)
    job, policy = Job(model, sample, input_signature, request, parts_text=False), Policy.of(request)
    with progress_display.stages(progress) as begin, staged(path, folder=True) as (new, notes):
        begin("tracing the model")
        trace = job.subject.traces.for_any_size()
        saved_model.require_portable(trace)
        begin("running Keras on the test inputs")
        reference = job.reference()
        begin("writing the SavedModel")
        saved_model.save(job.subject, trace, new)
        begin("checking the SavedModel")
        report = _passed(check(reference, new, policy), path, _advice(policy, ""))
    report.notes = notes + report.notes
    return report


def verify(
    model: Model,
    path: StrPath,
    sample: Any = None,
    *,
    input_signature: Any = None,
    signature: str | None = None,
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
    `signature` is the model's if that is a SavedModel, and else the file's.
    """
    request = Request(
        dtype=dtype,
        channels_first=channels_first,
        random=random,
        cache=cache,
        rtol=rtol,
        atol=atol,
        signature=signature,
        writes=False,
    )
    tokenizer = companion.path_for(path_of(path))
    job = Job(model, sample, input_signature, request, parts_text=tokenizer.is_file())
    _require_signatures(request, job.has_signatures or path_of(path).is_dir())
    if request.is_int8 and job.subject.sample is None:
        raise UsageError('dtype="int8" needs a sample of real inputs to judge the file on.')
    with progress_display.stages(progress) as begin:
        begin("running Keras on the test inputs")
        reference = job.reference()
        begin("checking the file")
        of_the_file = None if job.has_signatures else signature
        report = check(reference, path_of(path), Policy.of(request), signature=of_the_file).report
    if job.tokenizer and tokenizer.read_bytes() != job.tokenizer:
        report.failures.append(f"{tokenizer} isn't the tokenizer that the model's export writes.")
    return report


def _require_signatures(request: Request, has_any: bool) -> None:
    if request.signature is not None and not has_any:
        raise UsageError("`signature` picks one of a SavedModel's, and this is none. Leave it out.")


def _advice(policy: Policy, otherwise: str) -> str:
    """The way out of a failed check, where the finding has none of its own."""
    if policy.is_explicit:
        return "Raise rtol or atol, or leave both out."
    if policy.dtype == "float16":
        return 'The model needs more than float16 there: export with dtype="float32".'
    return otherwise


def _passed(verdict: Verdict, path: StrPath, advice: str) -> Report:
    """The report of a file that is to go to `path`. Raises `ExportError` if it failed."""
    report = verdict.report
    report.path = os.fsdecode(path)
    if verdict.finding is None:
        return report
    report.failures = [verdict.finding.with_advice(advice)]
    message = f"The export failed its check, so {path} wasn't written. {report.failures[0]}"
    raise ExportError(message, report)
