"""Keeping a swap from changing which layers see a mask.

A function, an op or a Lambda drops its input's mask and an activation layer passes it on, so the
one can't simply take the other's place.
"""

from typing import Any

import keras

from ..activations.tensors import Tensor, register
from ..keras_private import mask_of
from .inspection import Layer, walk
from .sites import Site


@register
class Unmasked(keras.layers.Layer):
    """Applies the layer `activation`, and drops the mask."""

    def __init__(self, activation: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = keras.activations.get(activation)

    def build(self, input_shape: Any) -> None:
        if not self.activation.built:
            self.activation.build(input_shape)

    def call(self, inputs: Tensor) -> Tensor:
        return self.activation(inputs) * 1  # A mask belongs to a tensor, and this is a new one.

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.activation)
        return super().get_config() | {"activation": inner}


def makes_masks(model: Layer) -> bool:
    return any(
        getattr(layer, "mask_zero", False) or isinstance(layer, keras.layers.Masking)
        for layer in walk(model).values()
    )


def drops_a_mask(site: Site, model: Layer, has_masks: bool) -> bool:
    old = site.layer
    if site.role != "attribute":
        is_lambda = type(old) is keras.layers.Lambda
        if site.slot or (old.mask is not None if is_lambda else isinstance(old, keras.Layer)):
            return False
        inputs = keras.tree.flatten(getattr(old, "input", None))  # Keras 3.15 lists the mask too.
        if any(mask_of(x) is not None for x in inputs):
            return True
        if len(site.route) == 1 and isinstance(model, keras.Function):
            return False
    # Inside another layer or model, only a run would show whether a mask comes this far.
    return has_masks


def wrapped(entry: dict[str, Any]) -> dict[str, Any]:
    """A serialized layer, inside an Unmasked that takes over its name."""
    config = entry["config"]
    inner = entry | {"config": config | {"name": f"{config['name']}_activation"}}
    return {
        "class_name": Unmasked.__name__,
        "registered_name": keras.saving.get_registered_name(Unmasked),
        "module": __name__,
        "config": {"activation": inner, "name": config["name"], "dtype": config["dtype"]},
    }
