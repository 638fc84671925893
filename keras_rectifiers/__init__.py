"""Keras 3 layers for the rectifier family of activations."""

from . import functional
from .activations.layers import (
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
from .activations.registry import get, names
from .activations.trainable import JumpReLU, PReLU, StarReLU, Swish
from .tools import inspection
from .tools.plotting import plot
from .tools.sites import Site, find_sites
from .tools.stats import ActivationStatsLogger, activation_stats
from .tools.swap import swap_activations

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
    "inspection",
    "names",
    "plot",
    "swap_activations",
]
