"""Activations by name."""

import difflib
import re
from typing import Any, TypeVar

from .base import Rectifier
from .tensors import register

Class = TypeVar("Class", bound=type[Rectifier])

# A name's layer, and the arguments that the name itself fixes.
_LAYERS: dict[str, tuple[type[Rectifier], dict[str, Any]]] = {}


def named(layer: Class) -> Class:
    """Register a layer with Keras, and here under its function's name and its `variants`."""
    _LAYERS[layer.function.__name__] = (layer, {})
    _LAYERS.update({name: (layer, fixed) for name, fixed in layer.variants.items()})
    return register(layer)


def classes() -> list[type[Rectifier]]:
    return list(dict.fromkeys(layer for layer, _ in _LAYERS.values()))


def names() -> list[str]:
    """Every name that `get` knows."""
    return list(_LAYERS)


def get(name: str, /, **kwargs: Any) -> Rectifier:
    """A new layer for `name`, made with `kwargs`. Case, hyphens and underscores don't matter."""
    if not isinstance(name, str):
        raise ValueError(f"An activation's name must be a string. Received: {name!r}")
    known = {normalize(known): known for known in _LAYERS}
    if normalize(name) not in known:
        nearest = [known[key] for key in difflib.get_close_matches(normalize(name), known)]
        hint = f"The nearest are {', '.join(nearest)}. " if nearest else ""
        raise ValueError(f"Unknown activation {name!r}. {hint}All names: {', '.join(_LAYERS)}.")
    layer, fixed = _LAYERS[known[normalize(name)]]
    return layer(**fixed, **kwargs)


def normalize(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).lower()
