"""What an export prints: its stages, once it has run long enough for someone to wonder."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator

QUIET_SECONDS = 5.0

# tf2onnx logs a traceback for each failure that we go on to report ourselves, and TensorFlow
# warns of retracing because the check changes shapes on purpose.
_LOG_LEVELS = {"tf2onnx": logging.CRITICAL, "tensorflow": logging.ERROR}


@contextlib.contextmanager
def stages(enabled: bool) -> Iterator[Callable[[str], None]]:
    """Yield the function to call at the start of each stage."""
    current = "starting"
    long = threading.Event()

    def show() -> None:
        long.set()
        print(f"keras-rectifiers: {current}...", file=sys.stderr, flush=True)

    def begin(stage: str) -> None:
        nonlocal current
        current = stage
        if long.is_set():
            show()

    timer = threading.Timer(QUIET_SECONDS, show)
    with contextlib.ExitStack() as restore:
        for name, level in _LOG_LEVELS.items():
            logger = logging.getLogger(name)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        # tf2onnx also logs to the root logger, which would give itself a handler for good.
        placeholder = logging.NullHandler()
        logging.root.addHandler(placeholder)
        restore.callback(logging.root.removeHandler, placeholder)
        restore.callback(timer.cancel)
        if enabled:
            timer.start()
        yield begin
