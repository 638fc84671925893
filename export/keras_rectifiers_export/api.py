"""The pipeline: signature, trace, convert, rewrite, check, move into place."""

import math
import numbers
import os
from pathlib import Path
from typing import Any

import ml_dtypes
import onnx_ir as ir

from . import progress as progress_display
from . import saved_model, targets
from .check import Check
from .convert import convert
from .errors import ExportError, UsageError
from .options import DEFAULT_OPSET, DTYPES, OPSETS, TARGETS
from .report import Report
from .rewrite import precision, rewrite
from .rewrite.finish import finish
from .source import Source
from .trace import trace

StrPath = str | os.PathLike[str]

# Protobuf's limit, less room for the graph.
_LARGEST_WEIGHTS = 2**31 - 2**24


def to_onnx(
    model: Any,
    path: StrPath,
    sample: Any = None,
    *,
    input_signature: Any = None,
    opset: int = DEFAULT_OPSET,
    optimize_for: str = "cpu",
    dtype: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
) -> Report:
    """Export `model` to an ONNX file, which is kept only if onnxruntime agrees with Keras on it.

    Args:
        sample: Example inputs, nested as the model takes them, or a .npy or .npz path.
            Optional if the model declares its inputs.
        input_signature: A `keras.InputSpec` or `tf.TensorSpec` per input, to fix or free sizes.
        optimize_for: "cpu" for the forms that are fastest on onnxruntime's CPU provider, or
            "portable" for the single standard op wherever there is one.
        dtype: "float32" or "float16". By default float32, or float64 for a float64 model.
        rtol, atol: Allow exactly `atol + rtol * scale`, where the scale is an output's largest
            magnitude, in place of the default tolerance.
        progress: Name each stage on stderr once the export has run for five seconds.

    Raises:
        ExportError: The model can't be exported, or the file failed. `path` is untouched.
    """
    _check_choice("opset", opset, OPSETS, f"an integer from {OPSETS[0]} to {OPSETS[-1]}")
    _check_choice("optimize_for", optimize_for, TARGETS, " or ".join(map(repr, TARGETS)))
    _check_choice("dtype", dtype, (*DTYPES, None), "'float32', 'float16' or None")
    _check_tolerances(rtol, atol)
    source = Source(model, sample, input_signature)
    _check_size(model)
    with progress_display.stages(progress) as begin, targets.staged(path, folder=False) as staged:
        begin("tracing the model")
        traced = trace(source)
        begin("running Keras on the test inputs")
        check = Check(source, rtol, atol)
        shapes = [tuple(y.shape) if y.shape.rank else () for y in traced.function.outputs]
        begin("converting to ONNX")
        onnx_model = convert(traced, int(opset))
        begin("rewriting the graph")
        if dtype is not None:
            precision.narrow_to_float32(onnx_model)
        # The fast forms count on float32's range.
        rewrites = rewrite(onnx_model, "portable" if dtype == "float16" else optimize_for)
        if dtype == "float16":
            onnx_model = precision.to_float16(onnx_model)
        finish(onnx_model, source.signature.inputs, check.describe_outputs(shapes))
        ir.save(onnx_model, staged, format="protobuf")
        del onnx_model, traced  # The check loads its own copy.
        begin("checking the file in onnxruntime")
        report = check.run(staged)
        report.rewrites = rewrites
        return _require_pass(report, path)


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
    _check_tolerances(rtol, atol)
    source = Source(model, sample, input_signature)
    with progress_display.stages(progress) as begin, targets.staged(path, folder=True) as staged:
        begin("tracing the model")
        trace(source)  # For its refusal of random and stateful models.
        begin("running Keras on the test inputs")
        check = Check(source, rtol, atol)
        begin("writing the SavedModel")
        saved_model.write(source, staged)
        begin("checking the SavedModel")
        return _require_pass(check.run(staged), path)


def verify(
    model: Any,
    path: StrPath,
    sample: Any = None,
    *,
    input_signature: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
) -> Report:
    """Compare any ONNX file or SavedModel with `model`. See `Report.passed` for the verdict.

    The arguments are those of `to_onnx`. Raises `UsageError` if the file can't be read at all.
    """
    _check_tolerances(rtol, atol)
    source = Source(model, sample, input_signature)
    with progress_display.stages(progress) as begin:
        begin("running Keras on the test inputs")
        check = Check(source, rtol, atol)
        begin("checking the file")
        return check.run(Path(path))


def _require_pass(report: Report, path: StrPath) -> Report:
    report.path = os.fspath(path)
    if not report.passed:
        reasons = " ".join(report.failures)
        raise ExportError(
            f"The export failed its check, so {path} wasn't written. {reasons}", report
        )
    return report


def _check_choice(name: str, value: object, choices: Any, wanted: str) -> None:
    if value not in choices:
        raise UsageError(f"`{name}` must be {wanted}. Received: {name}={value!r}")


def _check_tolerances(rtol: object, atol: object) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (
            isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        ):
            raise UsageError(f"`{name}` must be a finite number >= 0. Received: {name}={value!r}")


def _check_size(model: Any) -> None:
    # Half-precision weights pass through float32.
    size = sum(
        math.prod(w.shape)
        * (max(ml_dtypes.finfo(w.dtype).bits, 32) // 8 if "float" in w.dtype else 1)
        for w in model.weights
    )
    if size > _LARGEST_WEIGHTS:
        raise ExportError(
            f"The weights take {size / 2**30:.2f} GiB, and an ONNX file can't hold more than 2 GB. "
            "Export the model in parts, or use to_saved_model."
        )
