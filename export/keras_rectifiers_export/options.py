"""The choices that the functions, the callback and the command line share."""

import importlib.metadata
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from .errors import UsageError

OPSETS = range(17, 29)
DEFAULT_OPSET = 20
TARGETS = ("cpu", "throughput", "portable", "none")
DTYPES = ("float32", "float16", "int8")
CHECKED_DTYPES = (*DTYPES, "bfloat16")
_OUR_KEYS = ("keras_rectifiers.", "keras.version")


def version() -> str:
    return importlib.metadata.version("keras-rectifiers")


def require_valid(
    opset: Any = DEFAULT_OPSET,
    optimize_for: Any = "cpu",
    dtype: Any = None,
    metadata: Any = None,
    conversions: Any = None,
    rtol: Any = None,
    atol: Any = None,
    random: Any = False,
    cache: Any = False,
    dtypes: Sequence[str] = DTYPES,
) -> None:
    def require(name: str, value: object, holds: bool, wanted: str) -> None:
        if not holds:
            raise UsageError(f"`{name}` must be {wanted}. Received: {name}={value!r}")

    require("opset", opset, opset in OPSETS, f"an integer from {OPSETS[0]} to {OPSETS[-1]}")
    require("optimize_for", optimize_for, optimize_for in TARGETS, " or ".join(map(repr, TARGETS)))
    require("dtype", dtype, dtype in (*dtypes, None), f"{', '.join(map(repr, dtypes))} or None")
    for name, value in (("rtol", rtol), ("atol", atol)):
        is_size = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        require(name, value, value is None or is_size, "a finite number >= 0")
    require("atol", atol, atol is None or dtype != "int8", "left out for int8, whose limit is rtol")
    for name, value in (("random", random), ("cache", cache)):
        require(name, value, value in (False, True), "True or False")
    is_plain = dtype != "int8" and not cache
    require("random", random, is_plain or not random, 'left out with dtype="int8" or cache=True')
    if conversions is not None:
        pairs = conversions.items() if isinstance(conversions, Mapping) else [(None, None)]
        is_table = all(isinstance(key, type | str) and callable(rule) for key, rule in pairs)
        wanted = "a dict from a layer's class, or a TensorFlow op's type, to a function"
        require("conversions", conversions, is_table, wanted)
    if metadata is not None:
        entries = [*metadata, *metadata.values()] if isinstance(metadata, Mapping) else [None]
        is_text = all(isinstance(entry, str) for entry in entries)
        require("metadata", metadata, is_text, "a dict of strings; json.dumps makes one of a list")
        is_free = not any(key.startswith(_OUR_KEYS) for key in metadata)
        require("metadata", metadata, is_free, f"without keys that begin {' or '.join(_OUR_KEYS)}")
