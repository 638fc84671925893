"""What an export prints: its stages, once it has run long enough for someone to wonder."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator

QUIET_SECONDS = 5.0

_logging_lock = threading.RLock()


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """onnxruntime's quantizer logs advice to the root logger, which would then keep a handler."""
    placeholder, thread = logging.NullHandler(), threading.get_ident()

    def is_not_ours(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with _logging_lock, contextlib.ExitStack() as restore:
        restore.callback(logging.root.removeHandler, placeholder)
        logging.root.addHandler(placeholder)
        restore.callback(logging.root.removeFilter, is_not_ours)
        logging.root.addFilter(is_not_ours)
        yield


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
    thread, logger = threading.get_ident(), logging.getLogger("tensorflow")

    def matters(record: logging.LogRecord) -> bool:
        # TensorFlow warns of retracing because the check changes shapes on purpose.
        return record.thread != thread or record.levelno >= logging.ERROR

    with contextlib.ExitStack() as restore:
        logger.addFilter(matters)
        restore.callback(logger.removeFilter, matters)
        restore.callback(timer.cancel)
        if enabled:
            timer.start()
        yield begin
