"""The activations as pure functions, with the same defaults as the layers."""

import typing as _typing

from .activations import functions as _functions

if _typing.TYPE_CHECKING:
    from .activations.functions import *  # noqa: F403

_ACTIVATIONS = {name: f for name, f in vars(_functions).items() if hasattr(f, "unchecked")}
__all__ = sorted(_ACTIVATIONS)
globals().update(_ACTIVATIONS)
