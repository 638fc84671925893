"""Keras 3 layers for the rectifier family of activations, and tools that look into models."""

import typing as _typing

from . import functional
from .activations import registry as _registry
from .activations.gated import GEGLU, Gated, ReGLU, SwiGLU
from .activations.layers import Maxout, TopK
from .activations.mixture import Mixture
from .activations.registry import get, names
from .tools.plotting import plot
from .tools.sites import Site, find_sites
from .tools.stats import ActivationStatsLogger, activation_stats
from .tools.swap import swap_activations

if _typing.TYPE_CHECKING:
    from .activations.layers import *  # noqa: F403
    from .activations.trainable import *  # noqa: F403

__all__ = [
    "GEGLU",
    "ActivationStatsLogger",
    "Gated",
    "Maxout",
    "Mixture",
    "ReGLU",
    "Site",
    "SwiGLU",
    "TopK",
    "activation_stats",
    "find_sites",
    "functional",
    "get",
    "names",
    "plot",
    "swap_activations",
]
__all__ += [layer.__name__ for layer in _registry.classes()]
globals().update({layer.__name__: layer for layer in _registry.classes()})


def __dir__() -> list[str]:
    return __all__
