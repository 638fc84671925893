"""Loading the files of Keras 2 with tf-keras, so that they predict what they did there."""

from collections.abc import Collection
from typing import Any

import tf_keras

from ..errors import UsageError
from . import functions, keras2_screen, keras2_weights, stored
from .stored import Config, CustomObjects, Stored

# The first release with each of these. In an earlier one's file, the name is the owner's.
_CAME_WITH = {"swish": (2, 4), "gelu": (2, 4), "mish": (2, 12)}
_WITH_SWISH_TOO = "2.3.0-tf"  # TensorFlow 2.2's.
_PUBLIC = {"Functional": "Model", "Sequential": "Sequential"}
# The plain layers that compute the same. tf-keras converts the weights as it loads them.
_FOR_CUDNN = {"CuDNNLSTM": {}, "CuDNNGRU": {"reset_after": True}}


def load(file: Stored, custom_objects: CustomObjects, trust_lambdas: bool) -> Any:
    own = {*custom_objects, *tf_keras.utils.get_custom_objects()}
    custom_objects = {**functions.ADDONS, "Addons>GELU": _AddonsGELU, **custom_objects}
    known = {*own, *custom_objects}
    config = stored.without_compiling(file.config)
    if file.suffix == ".keras" and "module" not in config and config["class_name"] in _PUBLIC:
        # `to_json` leaves the module out.
        config |= {"module": "keras", "class_name": _PUBLIC[config["class_name"]]}
    for entry in stored.entries(config):
        _require_owners_functions(entry, file, own)
        _upgrade(entry)
        if not trust_lambdas:
            keras2_screen.screen(entry, known, custom_objects)
    if file.version < (2, 10):
        custom_objects.setdefault("MultiHeadAttention", MultiHeadAttention)
    with stored.scratch_path(file) as copied:  # tf-keras also opens a zip for writing.
        stored.copy_with(config, file, copied)
        if copied.suffix == ".keras":
            keras2_weights.mend(copied)
        return tf_keras.models.load_model(str(copied), custom_objects, False, not trust_lambdas)


def _require_owners_functions(entry: Config, file: Stored, own: Collection[str]) -> None:
    for key in ("activation", "recurrent_activation"):
        name = entry.get(key)
        if not isinstance(name, str) or name in own or file.version >= _CAME_WITH.get(name, ()):
            continue
        if (name, file.release) != ("swish", _WITH_SWISH_TOO):
            raise UsageError(
                f"Keras {file.release}, which wrote it, had no {name}, so "
                f"{stored.needs_import(name)}"
            )


def _upgrade(entry: Config) -> None:
    kind, config = entry.get("class_name"), entry.get("config")
    if not isinstance(kind, str) or not isinstance(config, dict):
        return
    if kind in ("GRU", "GRUCell"):  # Before 2.1.5 there was no choice, and the default has changed.
        config.setdefault("reset_after", False)
    if kind in _FOR_CUDNN:
        entry["class_name"] = kind.removeprefix("CuDNN")
        config.update(activation="tanh", recurrent_activation="sigmoid", **_FOR_CUDNN[kind])
        if "module" in entry:
            entry.update(module="keras.layers", registered_name=None)


class MultiHeadAttention(tf_keras.layers.MultiHeadAttention):
    """Before Keras 2.10, it neither used its inputs' masks nor passed one on."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_masking = False

    def _compute_attention_mask(self, *_: Any, attention_mask: Any = None, **__: Any) -> Any:
        return attention_mask


class _AddonsGELU(tf_keras.layers.Layer):
    """TensorFlow Addons's layer."""

    def __init__(self, approximate: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.approximate, self.supports_masking = approximate, True

    def call(self, inputs: Any) -> Any:
        return tf_keras.activations.gelu(inputs, self.approximate)
