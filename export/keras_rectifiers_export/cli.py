"""The `keras-rectifiers` command."""

import argparse
import contextlib
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from .errors import ExportError, UsageError, gist
from .options import DEFAULT_OPSET, DTYPES, OPSETS, TARGETS
from .report import Report, printable

_ONNX_ONLY = ("opset", "optimize_for", "dtype")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-rectifiers",
        description="Export a Keras model and prove that the file computes the same.",
        epilog="Exit status: 0 verified, 1 export or parity failed, 2 wrong usage or bad file.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    export = commands.add_parser("export", help="write a checked ONNX file or SavedModel")
    verify = commands.add_parser("verify", help="check any ONNX file or SavedModel")
    for command in (export, verify):
        add = command.add_argument
        add("model", type=Path, help="a .keras or .h5 file")
        add("file", type=Path, help="the ONNX file or SavedModel folder")
        add("--sample", type=Path, help="example inputs, as .npy or .npz")
        add(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module or .py file that defines custom layers; may be repeated",
        )
        add("--rtol", type=float, help="allowed error, as a share of each output's scale")
        add("--atol", type=float, help="allowed absolute error")
        add("--json", action="store_true", help="print the report as JSON")
        add("--verbose", action="store_true", help="show TensorFlow's log and tracebacks")
    add = export.add_argument
    add("--format", choices=("onnx", "saved_model"), default="onnx", help="default: onnx")
    add("--opset", type=int, help=f"{OPSETS[0]} to {OPSETS[-1]}; default: {DEFAULT_OPSET}")
    add("--optimize-for", choices=TARGETS, help="onnxruntime's CPU (default), or any runtime")
    add("--dtype", choices=DTYPES, help="default: float32, or float64 for a float64 model")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if not args.verbose:
        _silence_libraries()
    # As an exception, termination removes the half-written file on its way out.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Imported code may print.
            report = _run(args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if args.verbose:
            sys.excepthook(type(error), error, error.__traceback__)
        return _fail(error, args.json)
    print(report.to_json() if args.json else report)
    return 0 if report.passed else 1


def _run(args: argparse.Namespace) -> Report:
    options = {k: v for k, v in vars(args).items() if k in _ONNX_ONLY and v is not None}
    to_folder = getattr(args, "format", None) == "saved_model"
    if options and to_folder:
        raise UsageError("--opset, --optimize-for and --dtype apply to ONNX only. Leave them out.")

    from . import api, loading  # These take seconds, and read the environment set above.

    model = loading.load_model(args.model, args.imports)
    export = api.to_saved_model if to_folder else api.to_onnx
    action = api.verify if args.command == "verify" else export
    return action(model, args.file, args.sample, rtol=args.rtol, atol=args.atol, **options)


def _fail(error: Exception, as_json: bool) -> int:
    message = str(error)
    if not isinstance(error, ExportError):
        message = f"Unexpected {type(error).__name__}: {gist(error)} (--verbose shows where)."
    print(f"keras-rectifiers: {printable(message)}", file=sys.stderr)
    if as_json:
        report = getattr(error, "report", None)
        print(report.to_json() if report else json.dumps({"passed": False, "failures": [message]}))
    return 2 if isinstance(error, UsageError) else 1


def _silence_libraries() -> None:
    """TensorFlow writes some lines straight to descriptor 2, whatever its log level."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    logging.disable()
    warnings.simplefilter("ignore")
