"""Inputs that are larger than the sample's, as rare events are. A fixed range would clip them."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from keras_rectifiers.data.reading import count_rows, has_equal_rows, take_rows

from ..errors import UsageError
from ..inputs.samples import Sample
from .episodes import Episode, Kind
from .reference import REJECTED, Reference

GAIN = 4
_MOST_EXAMPLES, _FEWEST_EXAMPLES = 256, 32
_MOST_ELEMENTS = 2**22


def episodes(reference: Reference) -> Iterator[Episode]:
    """The sample's first examples, with each column spread further about its mean."""
    sample = reference.subject.sample
    if sample is None or not reference.quantities:
        return
    arrays = sample.groups[0]
    if has_equal_rows(arrays):
        per_example = sum(x.size for x in take_rows(arrays, slice(1))) or 1
        count = int(np.clip(_MOST_ELEMENTS // per_example, _FEWEST_EXAMPLES, _MOST_EXAMPLES))
        arrays = take_rows(arrays, slice(count))
    larger = []
    for spec, x in zip(reference.interface.inputs, arrays, strict=True):
        is_quantity = x.ndim and spec.name in reference.quantities
        larger.append(_enlarged(x, spec.dtype) if is_quantity else x)
    label = f"the sample ×{GAIN}"
    try:
        for episode in reference.sample_episodes(Sample([larger])):
            yield Episode(
                [
                    dataclasses.replace(x, kind=Kind.UNUSUAL, label=label, gain=GAIN)
                    for x in episode.steps
                ]
            )
    except UsageError:
        reference.left_out[REJECTED] += count_rows(larger)


def _enlarged(x: np.ndarray, dtype: str) -> np.ndarray:
    """As far as the input's type allows."""
    values = x.astype(float)
    others = tuple(range(max(x.ndim - 1, 1)))
    centre = np.where(np.isfinite(values), values, 0).mean(axis=others, keepdims=True)
    values = centre + GAIN * (values - centre)
    if "int" in dtype:
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)
