"""Reading a sample as people save it, and fitting its arrays to the model's inputs."""

import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .errors import UsageError, gist
from .report import TensorInfo

_LABEL_NAME = re.compile(r"(y|labels?|targets?)(_.*)?|.*_(y|labels?|targets?)", re.IGNORECASE)


def read(sample: Any) -> dict[str, np.ndarray] | list[np.ndarray]:
    """The arrays in `sample`, or in the file that it names: by name if they have names."""
    if isinstance(sample, str | os.PathLike):
        return _load(sample)
    if isinstance(sample, Mapping):
        return {str(name): _array(array) for name, array in sample.items()}
    if isinstance(sample, list | tuple) and all(np.ndim(getattr(a, "shape", 0)) for a in sample):
        return [_array(array) for array in sample]
    return [_array(sample)]


def _array(data: Any) -> np.ndarray:
    try:
        return np.asarray(data)
    except ValueError as error:
        raise UsageError(f"The sample must be one array per input: {gist(error)}") from error


def _load(path: str | os.PathLike[str]) -> dict[str, np.ndarray] | list[np.ndarray]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [loaded]
        with loaded:
            arrays = {name: _member(loaded, name) for name in loaded.files}
        if arrays and all(array.dtype == object for array in arrays.values()):
            raise ValueError("only pickled arrays")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        why = "it isn't a NumPy file, or holds pickled objects" if "pickle" in str(error) else ""
        raise UsageError(
            f"Can't read the sample {path}: {why or gist(error)}. "
            "Save plain arrays with numpy.save or numpy.savez."
        ) from error
    return list(arrays.values()) if all(re.fullmatch(r"arr_\d+", n) for n in arrays) else arrays


def _member(archive: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        return np.empty((), object)  # Labels from pandas are often pickled, and we need none.


def assign(
    found: dict[str, np.ndarray] | list[np.ndarray], inputs: Sequence[TensorInfo], ordered: bool
) -> list[np.ndarray]:
    """One batched array per input. `ordered` says that the model takes its inputs by position.

    An input whose dtype is "any" keeps the dtype of its array.
    """
    named = isinstance(found, dict)
    arrays = found if isinstance(found, dict) else {f"#{i}": a for i, a in enumerate(found)}

    def refuse(reason: str) -> UsageError:
        have = ", ".join(str(TensorInfo(n, a.shape, a.dtype.name)) for n, a in arrays.items())
        return UsageError(
            f"The sample {reason}. Expected: {', '.join(map(str, inputs))}. "
            f"Found: {have or 'no arrays'}. Give one array per input, under the input's name."
        )

    if not named and len(arrays) == len(inputs) and (ordered or len(inputs) == 1):
        choices = [[name] for name in arrays]
    else:
        choices = [_candidates(spec, inputs, arrays) for spec in inputs]
        choices = _narrow(choices, list(arrays) if ordered and not named else None)
    batches = []
    for spec, names in zip(inputs, choices, strict=True):
        if len(names) > 1:
            raise refuse(f"is ambiguous: {' and '.join(names)} all fit the input {spec.name!r}")
        batch = _fit(arrays[names[0]], spec) if names else None
        if batch is None:
            raise refuse(f"has no array with the shape and values for the input {spec.name!r}")
        batches.append(batch)
    if len({len(batch) for batch in batches}) > 1:
        raise refuse("has a different number of examples for each input")
    if not all(batch.size for batch in batches):
        raise refuse("is empty")
    return batches


def _candidates(
    spec: TensorInfo, inputs: Sequence[TensorInfo], arrays: dict[str, np.ndarray]
) -> list[str]:
    if spec.name in arrays:
        return [spec.name]
    taken = {other.name for other in inputs}
    free = [name for name in arrays if name not in taken and not _LABEL_NAME.fullmatch(name)]
    fitting = [
        name for name in free or arrays.keys() - taken if _fit(arrays[name], spec) is not None
    ]
    # A vector of labels can pass for one example without its batch axis.
    return sorted([n for n in fitting if arrays[n].ndim == len(spec.shape)] or fitting)


def _narrow(choices: list[list[str]], order: list[str] | None) -> list[list[str]]:
    """Strike out arrays that another input must have, or that would come out of `order`."""
    for _ in choices:
        for index, names in enumerate(choices):
            if order and names:
                first = min(map(order.index, names))
                last = max(map(order.index, names))
                for later in choices[index + 1 :]:
                    later[:] = [name for name in later if order.index(name) > first]
                for earlier in choices[:index]:
                    earlier[:] = [name for name in earlier if order.index(name) < last]
            elif len(names) == 1:
                for other in choices[:index] + choices[index + 1 :]:
                    other[:] = [name for name in other if name != names[0]]
    return choices


def _fit(array: np.ndarray, spec: TensorInfo) -> np.ndarray | None:
    """`array` in the shape and dtype of `spec`, or None if that would change its meaning."""
    readings = [array, array[None]]
    if spec.shape[-1] == 1:  # Keras adds a missing last axis of size 1 too.
        readings += [array[..., None], array[None, ..., None]]
    for batch in readings:
        if batch.ndim == len(spec.shape) and all(
            size == wanted or not isinstance(wanted, int)
            for size, wanted in zip(batch.shape[1:], spec.shape[1:], strict=True)
        ):
            return _convert(batch, spec.dtype)
    return None


def _convert(array: np.ndarray, dtype: str) -> np.ndarray | None:
    is_text = array.dtype.kind in "OSU"
    if dtype == "any" or (is_text and dtype == "string"):
        return array
    if is_text or dtype == "string" or array.dtype.kind in "cmM":
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    if converted is array:
        return array
    if "float" in dtype:
        return converted if np.array_equal(np.isinf(converted), np.isinf(array)) else None
    return converted if np.array_equal(converted, array) else None
