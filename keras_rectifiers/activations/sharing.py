"""Keeping a layer that is the `activation=` of several others one layer, through a saved file.

Keras stores its weights once, and marks each use as shared but the first, whose config it has
copied by then. Loading then makes two layers and finds no weights for one. So while a model is
being saved, the layer's own config says which layer it is.
"""

from collections.abc import Callable
from typing import Any

import keras

_KEY = "instance"
_PROBE = keras.initializers.Zeros()


class _Unsaved(str):
    """A mark that hasn't been through a file. Wrappers copy layers by config, and mean to."""


def mark(layer: Any) -> dict[str, str]:
    keras.saving.serialize_keras_object(_PROBE)
    is_saving = "shared_object_id" in keras.saving.serialize_keras_object(_PROBE)
    return {_KEY: _Unsaved(id(layer))} if is_saving else {}


def restore(cls: type, config: dict[str, Any], make: Callable[[dict[str, Any]], Any]) -> Any:
    plain = {key: value for key, value in config.items() if key != _KEY}
    if type(config.get(_KEY)) is not str:
        return make(plain)
    name = keras.saving.get_registered_name(cls)
    entry = {"class_name": cls.__name__, "registered_name": name, "config": plain}
    return keras.saving.deserialize_keras_object(
        entry | {"shared_object_id": config[_KEY]}, {name: cls}
    )
