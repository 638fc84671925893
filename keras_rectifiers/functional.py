"""The activations as pure functions, with the same defaults as the layers."""

from .activations.functions import *  # noqa: F403
