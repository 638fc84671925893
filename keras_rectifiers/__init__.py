"""Keras 3 layers for the rectifier family of activations."""

from . import functional
from .layers import (
    ELU,
    GELU,
    DSiLU,
    ESwish,
    FlattenTSwish,
    HardSwish,
    LeakyReLU,
    Mish,
    ReLU,
    RReLU,
    SiLU,
    Softplus,
    SquaredReLU,
    TRec,
)
from .plotting import plot
from .registry import get, names
from .sites import Site, find_sites
from .stats import ActivationStatsLogger, activation_stats
from .swap import swap_activations
from .trainable import JumpReLU, PReLU, StarReLU, Swish

__all__ = [
    "ELU",
    "GELU",
    "ActivationStatsLogger",
    "DSiLU",
    "ESwish",
    "FlattenTSwish",
    "HardSwish",
    "JumpReLU",
    "LeakyReLU",
    "Mish",
    "PReLU",
    "RReLU",
    "ReLU",
    "SiLU",
    "Site",
    "Softplus",
    "SquaredReLU",
    "StarReLU",
    "Swish",
    "TRec",
    "activation_stats",
    "find_sites",
    "functional",
    "get",
    "names",
    "plot",
    "swap_activations",
]
