"""The kinds of model that can be exported, behind one interface."""

import os
import sys
from pathlib import Path

import keras

from ...aliases import Model
from ...errors import ExportError, UsageError
from ...loading.saved_model import is_one, load
from .base import Source
from .keras3 import Keras3
from .saved_model import SavedModel

__all__ = ["Source", "require_tensorflow", "source_of"]


def source_of(model: Model, signature: str | None = None) -> Source:
    """`signature` picks one of a SavedModel's."""
    require_tensorflow()
    if isinstance(model, keras.Model):
        return Keras3(model)
    if "tf_keras" in sys.modules and isinstance(model, sys.modules["tf_keras"].Model):
        from .keras2 import Keras2  # Importing tf_keras takes a second.

        return Keras2(model)
    if isinstance(model, str | os.PathLike) and is_one(Path(model)):
        model = load(Path(model))
    if hasattr(model, "signatures"):
        return SavedModel(model, signature)
    raise UsageError(
        f"Expected a keras.Model, a tf_keras.Model or a SavedModel folder. Received: {model!r}. "
        "Load a saved model with keras.saving.load_model, and wrap a single layer in "
        "keras.Sequential."
    )


def require_tensorflow() -> None:
    if keras.backend.backend() != "tensorflow":
        raise ExportError(
            f"Exporting needs Keras's TensorFlow backend, and this process uses "
            f"{keras.backend.backend()}. Save the model with model.save('model.keras'), then "
            "run `keras-rectifiers export model.keras model.onnx`, which loads it under "
            "TensorFlow."
        )
