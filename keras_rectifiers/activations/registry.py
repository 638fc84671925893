"""Activations by name."""

import difflib
import re
from typing import Any

from . import layers, trainable
from .base import Rectifier

# A name's layer, and the arguments that the name itself fixes.
_LAYERS: dict[str, tuple[type[Rectifier], dict[str, Any]]] = {
    "relu": (layers.ReLU, {}),
    "leaky_relu": (layers.LeakyReLU, {}),
    "rrelu": (layers.RReLU, {}),
    "trec": (layers.TRec, {}),
    "softplus": (layers.Softplus, {}),
    "elu": (layers.ELU, {}),
    "silu": (layers.SiLU, {}),
    "dsilu": (layers.DSiLU, {}),
    "eswish": (layers.ESwish, {}),
    "flatten_t_swish": (layers.FlattenTSwish, {}),
    "gelu": (layers.GELU, {}),
    "gelu_tanh": (layers.GELU, {"approximate": "tanh"}),
    "gelu_sigmoid": (layers.GELU, {"approximate": "sigmoid"}),
    "prelu": (trainable.PReLU, {}),
    "swish": (trainable.Swish, {}),
    "squared_relu": (layers.SquaredReLU, {}),
    "star_relu": (trainable.StarReLU, {}),
    "jump_relu": (trainable.JumpReLU, {}),
    "mish": (layers.Mish, {}),
    "hard_swish": (layers.HardSwish, {}),
}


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
