"""Reading a sample in the forms that people hold one in."""

import itertools
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..errors import UsageError, gist

# A dataset may never end, so reading stops at whichever of these comes first.
MOST_EXAMPLES = 2048
MOST_BYTES = 2**28

Arrays = dict[str, np.ndarray] | list[np.ndarray]


@dataclass(frozen=True)
class Sample:
    """The user's examples, in their own dtypes.

    Attributes:
        groups: One array per input in each. A dataset's batches of one shape are one group.
        is_partial: Whether reading stopped before the end of a dataset.
    """

    groups: list[list[np.ndarray]]
    is_partial: bool = False

    @property
    def examples(self) -> int:
        return sum(len(arrays[0]) for arrays in self.groups)


def has_equal_rows(arrays: Sequence[np.ndarray]) -> bool:
    """Whether the arrays can be cut into batches, or joined to others, as `predict` does."""
    return len(set(map(len, arrays))) == 1


class Table(dict[str, np.ndarray]):
    """A DataFrame's columns."""


@dataclass(frozen=True)
class Batches:
    """The items of a dataset, which may hold labels too."""

    items: Iterator[Any]


def read(sample: Any) -> Arrays | Batches:
    """The arrays in `sample`, or in the file that it names: by name if they have names."""
    if isinstance(sample, str | os.PathLike):
        return _load(sample)
    if isinstance(sample, keras.utils.PyDataset):
        count = sample.num_batches
        return Batches(
            map(sample.__getitem__, itertools.count() if count is None else range(count))
        )
    in_memory = isinstance(sample, Mapping | list | tuple) or hasattr(sample, "shape")
    if isinstance(sample, Iterable) and not in_memory:
        return Batches(iter(sample))
    return arrays_in(sample)


def up_to_the_limit(batches: Iterator[Arrays]) -> tuple[list[Arrays], bool]:
    """The first batches of a dataset, and whether there are more."""
    found, examples, size = list[Arrays](), 0, 0
    for batch in batches:
        if examples >= MOST_EXAMPLES or size >= MOST_BYTES:
            return found, True
        arrays = list(batch.values() if isinstance(batch, dict) else batch)
        found.append(batch)
        examples += max([1, *(len(array) for array in arrays[:1] if array.ndim)])
        size += sum(array.nbytes for array in arrays)
    return found, False


def arrays_in(data: Any) -> Arrays:
    if hasattr(data, "columns"):
        if len(set(map(str, data.columns))) < len(data.columns):
            raise UsageError("The sample has two columns of the same name. Rename or drop one.")
        return Table({str(name): _entry(data[name]) for name in data.columns})
    if isinstance(data, Mapping):
        return {str(name): _entry(array) for name, array in data.items()}
    if isinstance(data, list | tuple) and data:
        if isinstance(data, tuple) and (
            isinstance(data[0], Mapping) or hasattr(data[0], "columns")
        ):
            return arrays_in(data[0])  # Named inputs, and then labels.
        if all(hasattr(item, "shape") and not np.isscalar(item) for item in data):
            return [_array(array) for array in data]
    return [_array(data)]


def _entry(data: Any) -> np.ndarray:
    """A column that is no array fits no input, which is only an error if one needs it."""
    try:
        return _array(data)
    except UsageError:
        return np.empty(len(data), "V1")


def _array(data: Any) -> np.ndarray:
    """Numbers in a numeric dtype, with NaN where missing, and text as `str` objects."""
    if isinstance(data, tf.SparseTensor):
        data = tf.sparse.to_dense(data)
    try:
        array = np.asarray(data)
        if array.dtype.kind not in "OSUT":
            return array
        missing = np.asarray(data.isna()) if hasattr(data, "isna") else _is_missing(array)
        present = array[~missing].tolist()
        if all(isinstance(item, str | bytes) for item in present) and present:
            text = np.full(array.shape, "", object)
            text[~missing] = [x.decode() if isinstance(x, bytes) else str(x) for x in present]
            return text
        values = np.array(present)
    except UnicodeDecodeError as error:
        raise UsageError(f"The sample's text isn't UTF-8 ({error}). Decode it first.") from error
    except ValueError as error:
        raise UsageError(f"The sample must be one array per input: {gist(error)}") from error
    if values.dtype.kind not in "biuf":
        return np.empty(array.shape, "V1")  # Fits no input, and a spare column may be anything.
    if not missing.any():
        return values.reshape(array.shape + values.shape[1:])
    result = np.full(array.shape + values.shape[1:], np.nan)
    result[~missing] = values
    return result


def _is_missing(array: np.ndarray) -> np.ndarray:
    def test(item: Any) -> bool:
        return item is None or (isinstance(item, float) and item != item)

    return np.vectorize(test, otypes=[bool])(array)


def _load(path: str | os.PathLike[str]) -> Arrays:
    damage = (EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = {"arr_0": loaded}
        else:
            with loaded:
                arrays = {name: _member(loaded, name) for name in loaded.files}
        if arrays and all(array.dtype == object for array in arrays.values()):
            raise ValueError("only pickled arrays")
    except (OSError, ValueError, TypeError, OverflowError, NotImplementedError, *damage) as error:
        pickled = re.search("pickle|Python objects", str(error))
        why = "it isn't a NumPy file, or holds pickled objects" if pickled else gist(error)
        raise UsageError(
            f"Can't read the sample {path}: {why}. Save plain arrays with numpy.save or "
            "numpy.savez, and text as dtype str."
        ) from error
    if structured := [array for array in arrays.values() if array.dtype.names]:
        raise UsageError(
            f"The sample {path} holds a structured array, with the fields "
            f"{', '.join(structured[0].dtype.names or ())}. Save each field under its input's "
            "name: numpy.savez(path, **{name: array[name] for name in array.dtype.names})."
        )
    arrays = {name: _array(array) for name, array in arrays.items()}
    return list(arrays.values()) if all(re.fullmatch(r"arr_\d+", n) for n in arrays) else arrays


def _member(archive: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        return np.empty((), object)  # Labels from pandas are often pickled, and we need none.
