"""The pipeline: capture, lower, optimize, check, write."""

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

import keras

from . import int8, layer_map, lower, options
from . import progress as progress_display
from .capture.model import Capture
from .check import Policy, Reference, check, files
from .errors import ExportError, UsageError
from .inputs.interface import Interface
from .optimize import interface, optimize
from .options import DEFAULT_OPSET
from .report import Report
from .write import onnx_file, saved_model
from .write.staging import path_of, staged

StrPath = str | os.PathLike[str]
ChannelsFirst = bool | str | Collection[str]


def to_onnx(
    model: Any,
    path: StrPath,
    sample: Any = None,
    *,
    input_signature: Any = None,
    opset: int = DEFAULT_OPSET,
    optimize_for: str = "cpu",
    dtype: str | None = None,
    channels_first: ChannelsFirst = False,
    metadata: Mapping[str, str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
) -> Report:
    """Export `model` to an ONNX file, which is kept only if onnxruntime agrees with Keras on it.

    Args:
        model: A Keras model, a tf-keras model, or the folder of a SavedModel.
        sample: Example inputs: arrays nested as the model takes them, a DataFrame, strings, a
            dataset or other batches, or a .npy or .npz path. Optional if the model declares its
            inputs.
        input_signature: A `keras.InputSpec` or `tf.TensorSpec` per input, to fix or free sizes.
        optimize_for: "cpu" for the forms that are fastest on onnxruntime's CPU provider, or
            "portable" for the single standard op wherever there is one.
        dtype: "float32", "float16" or "int8". By default float32, or float64 for a float64 model.
        channels_first: True to give every image input and output its channels first, or the
            names of the ones to change.
        metadata: Text to store in the file, by key.
        rtol, atol: Allow exactly `atol + rtol * scale`, where the scale is an output's largest
            magnitude, in place of the default tolerance. For int8, `rtol` limits each output's
            RMS error as a share of its spread.
        progress: Name each stage on stderr once the export has run for five seconds.

    Raises:
        ExportError: The model can't be exported, or the file failed. `path` is untouched.
    """
    options.require_valid(
        opset=opset, optimize_for=optimize_for, dtype=dtype, metadata=metadata, rtol=rtol, atol=atol
    )
    files.require_opset(int(opset))
    capture, policy = Capture(model, sample, input_signature), Policy(dtype, rtol, atol)
    if dtype == "int8":
        int8.require_a_sample(capture)
    with progress_display.stages(progress) as begin, staged(path, folder=False) as (new, notes):
        begin("converting to ONNX")
        trace = capture.trace(lower.rules_for(capture.source))
        sizes = Interface(capture)
        onnx_model = lower.lower(trace, sizes.inputs, int(opset))
        outputs = interface.describe_outputs(onnx_model, capture.output_names(trace))
        notes += [*trace.notes, *lower.notes_on(onnx_model)]
        begin("running Keras on the test inputs")
        reference = Reference(sizes)
        moved = _channels_first(channels_first, reference)
        interface.move_channels_first(
            onnx_model,
            *(
                [i for i, x in enumerate(side) if x.name in moved]
                for side in (sizes.inputs, outputs)
            ),
        )
        begin("rewriting the graph")
        rewrites = optimize(onnx_model, optimize_for, dtype, notes)
        inputs, outputs = (
            [x.channels_first() if x.name in moved else x for x in side]
            for side in (sizes.inputs, sizes.output_axes(outputs))
        )
        needs = lower.oldest_runtime(onnx_model)
        interface.finish(onnx_model, inputs, outputs, capture.fingerprint, capture.layer_paths)
        exact = new.with_name("float32.onnx") if dtype == "int8" else new
        onnx_file.save(onnx_model, exact, _metadata(metadata, moved))
        del onnx_model, trace  # The check loads its own copy.
        begin("checking the file in onnxruntime")
        exact_policy = Policy("float32") if dtype == "int8" else policy
        advice = _advice(
            exact_policy, "Write that step with other keras.ops, or use to_saved_model."
        )
        report = check(reference, exact, exact_policy, advice=advice)
        if dtype == "int8" and report.passed:
            begin("quantizing")
            checked, report = report, int8.quantize(reference, exact, new, policy, moved)
            report.layers_checked = checked.layers_checked
            report.inconclusive |= checked.inconclusive
            report.notes = list(dict.fromkeys(checked.notes + report.notes))
        report.dtype = dtype or report.dtype
        report.rewrites, report.onnxruntime = rewrites, needs
        _require_pass(report, path)
    report.notes = notes + report.notes
    return report


def to_saved_model(
    model: Any,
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
    capture, policy = Capture(model, sample, input_signature), Policy(None, rtol, atol)
    with progress_display.stages(progress) as begin, staged(path, folder=True) as (new, notes):
        begin("tracing the model")
        trace = capture.trace()
        saved_model.require_portable(trace)
        begin("running Keras on the test inputs")
        reference = Reference(Interface(capture))
        begin("writing the SavedModel")
        saved_model.save(capture, trace, new)
        begin("checking the SavedModel")
        report = check(reference, new, policy, advice=_advice(policy, ""))
        _require_pass(report, path)
    report.notes = notes + report.notes
    return report


def verify(
    model: Any,
    path: StrPath,
    sample: Any = None,
    *,
    input_signature: Any = None,
    dtype: str | None = None,
    channels_first: ChannelsFirst = False,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
) -> Report:
    """Compare any ONNX file or SavedModel with `model`. See `Report.passed` for the verdict.

    The arguments are those of `to_onnx`. The file is held to the model's own precision, or to
    that of `dtype`, which may also be "bfloat16". Raises `UsageError` if it can't be read at all.
    """
    options.require_valid(dtype=dtype, dtypes=options.CHECKED_DTYPES, rtol=rtol, atol=atol)
    capture = Capture(model, sample, input_signature)
    if dtype == "int8" and capture.sample is None:
        raise UsageError('dtype="int8" needs a sample of real inputs to judge the file on.')
    with progress_display.stages(progress) as begin:
        begin("running Keras on the test inputs")
        reference = Reference(Interface(capture))
        begin("checking the file")
        moved = _channels_first(channels_first, reference)
        return check(reference, path_of(path), Policy(dtype, rtol, atol), moved)


def _channels_first(wanted: ChannelsFirst, reference: Reference) -> list[str]:
    """The names of the inputs and outputs whose last axis the file has second."""
    case, capture = reference.cases[0], reference.capture
    names = [*(x.name for x in capture.signature.inputs), *reference.output_names]
    ranks = {name: x.ndim for name, x in zip(names, (*case.inputs, *case.expected), strict=False)}
    if isinstance(wanted, bool):
        images = [name for name, rank in ranks.items() if rank > 3]
        if not wanted or images:
            return images if wanted and not capture.source.is_channels_first else []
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


def _metadata(given: Mapping[str, str] | None, moved: list[str]) -> dict[str, str]:
    ours = {"keras_rectifiers.version": options.version(), "keras.version": keras.version()}
    ours |= {layer_map.CHANNELS_FIRST_KEY: json.dumps(moved)} if moved else {}
    return ours | dict(given or {})


def _advice(policy: Policy, otherwise: str) -> str:
    """The way out of a failed check, where the finding has none of its own."""
    if policy.is_explicit:
        return "Raise rtol or atol, or leave both out."
    if policy.dtype == "float16":
        return 'The model needs more than float16 there: export with dtype="float32".'
    return otherwise


def _require_pass(report: Report, path: StrPath) -> None:
    report.path = os.fsdecode(path)
    if not report.passed:
        reasons = " ".join(report.failures)
        raise ExportError(
            f"The export failed its check, so {path} wasn't written. {reasons}", report
        )
