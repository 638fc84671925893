"""Finding the sizes at which a model's Python code takes another path.

A trace for any size shows such code `None`, and so holds one path only. Here the model is traced
at known sizes, with numbers that take note when code outside the libraries compares them.
TensorFlow has no hook for this, so `TensorShape` is patched while the trace lasts.
"""

import contextlib
import numbers
import operator
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from .trace import LOCK

# For each comparison in the code, by its place and turn: the left side less the right.
Margins = dict[tuple[Any, ...], float]

_LIBRARIES = (
    "tensorflow",
    "keras",
    "keras_rectifiers",
    "keras_rectifiers_export",
    "numpy",
    "optree",
)
_local = threading.local()


def _package(depth: int) -> str:
    return sys._getframe(depth + 1).f_globals.get("__name__", "").partition(".")[0]


def _note(size: int, other: Any) -> None:
    if hasattr(_local, "margins") and _package(2) not in _LIBRARIES:
        frame = sys._getframe(2)
        place = (frame.f_code, frame.f_lasti)
        _local.turns[place] += 1
        _local.margins[*place, _local.turns[place]] = float(size) - float(other)


class _Size(int):
    dtype = int  # Keras asks a number for its dtype, else for its class.

    def __bool__(self) -> bool:
        _note(self, 0)
        return int(self) != 0


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def method(size: int, other: Any) -> Any:
        if not isinstance(other, numbers.Real):
            return NotImplemented
        _note(size, other)
        return compare(float(size), float(other))

    return method


def _arithmetic(name: str) -> Any:
    def method(size: int, other: Any) -> Any:
        result = getattr(int, name)(size, other)
        return _Size(result) if type(result) is int else result

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Size, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_Size, _method, _arithmetic(_method))


def _watched(method: Any) -> Any:
    def watch(size: Any) -> Any:
        return _Size(size) if type(size) is int else size

    def wrapper(*args: Any) -> Any:
        result = method(*args)
        if not hasattr(_local, "margins") or _package(1) == "tensorflow":
            return result
        if isinstance(result, list):
            return list(map(watch, result))
        return map(watch, result) if isinstance(result, Iterator) else watch(result)

    return wrapper


@contextlib.contextmanager
def comparisons() -> Iterator[Margins]:
    """Yield the margins of the comparisons that this thread makes with sizes inside the block."""
    with LOCK, contextlib.ExitStack() as restore:
        for name in ("__getitem__", "__iter__", "as_list"):
            method = getattr(tf.TensorShape, name)
            restore.callback(setattr, tf.TensorShape, name, method)
            setattr(tf.TensorShape, name, _watched(method))
        restore.callback(vars(_local).clear)
        _local.margins, _local.turns = {}, Counter()
        yield _local.margins


def turning_points(size: int, margins: Margins, other_size: int, others: Margins) -> set[int]:
    """The sizes around each one at which a margin, taken as linear in the size, reaches 0."""
    found: set[int] = set()
    for place in margins.keys() & others.keys():
        slope = (others[place] - margins[place]) / (other_size - size)
        if slope and abs(zero := size - margins[place] / slope) < 2**31:
            reach = max(1, round(1 / abs(slope)))
            found |= {round(zero) - reach, round(zero), round(zero) + reach}
    return {size for size in found if size > 0}
