"""Keras 3 layers for the rectifier family of activations, and tools that look into models."""

from . import functional
from .activations import registry
from .activations.gated import GEGLU, Gated, ReGLU, SwiGLU
from .activations.layers import *  # noqa: F403
from .activations.layers import TopK
from .activations.registry import get, names
from .activations.trainable import *  # noqa: F403
from .tools import inspection
from .tools.plotting import plot
from .tools.sites import Site, find_sites
from .tools.stats import ActivationStatsLogger, activation_stats
from .tools.swap import swap_activations

__all__ = [
    "GEGLU",
    "ActivationStatsLogger",
    "Gated",
    "ReGLU",
    "Site",
    "SwiGLU",
    "TopK",
    "activation_stats",
    "find_sites",
    "functional",
    "get",
    "inspection",
    "names",
    "plot",
    "swap_activations",
]
__all__ += [layer.__name__ for layer in registry.classes()]
