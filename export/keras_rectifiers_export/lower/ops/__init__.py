"""A conversion for each TensorFlow op that Keras's layers and ops are made of."""

from . import (
    arithmetic,
    arrays,
    convolution,
    fourier,
    images,
    indexing,
    matrices,
    products,
    ragged,
    reductions,
    resize,
    scatter,
    statistics,
    strings,
    suppression,
)

__all__ = [
    "arithmetic",
    "arrays",
    "convolution",
    "fourier",
    "images",
    "indexing",
    "matrices",
    "products",
    "ragged",
    "reductions",
    "resize",
    "scatter",
    "statistics",
    "strings",
    "suppression",
]
