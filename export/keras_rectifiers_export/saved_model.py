"""Writing a model as a TensorFlow SavedModel."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from .errors import ExportError, gist
from .source import Source
from .trace import input_specs, traceable


def write(source: Source, folder: Path) -> None:
    """Save `serve`, nested as the model is, and `serving_default`, flat and by name."""
    specs = input_specs(source)

    def flat(*inputs: Any) -> list[Any]:
        # Constant seeds that nothing reads keep the seed variables out of the file.
        with keras.StatelessScope([(seed, tf.zeros(seed.shape, seed.dtype)) for seed in seeds]):
            return source.call(inputs)

    def serve(inputs: Any) -> Any:
        outputs = flat(*tree.flatten(inputs))
        return tree.pack_sequence_as(source.output_structure, outputs)

    def serving_default(*inputs: Any) -> dict[str, Any]:
        outputs = flat(*inputs)
        return dict(zip(source.output_names, outputs, strict=True))

    weights = set(map(id, source.model.weights))
    seeds = [variable for variable in source.model.variables if id(variable) not in weights]
    module = tf.Module()
    module.serve = tf.function(serve, [source.signature.pack(specs)], autograph=False)
    with traceable(source):
        signature = tf.function(serving_default, specs, autograph=False).get_concrete_function()
        module.weights = list(signature.variables)
        module.tables = [
            item
            for item in tf.train.TrackableView(source.model).descendants()
            if isinstance(item, tf.saved_model.experimental.TrackableResource)
        ]
        # The file is for serving, and a gradient function only makes loading warn.
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(module, str(folder), signature, options)
        except Exception as error:
            raise ExportError(f"TensorFlow can't save the model: {gist(error)}") from error
