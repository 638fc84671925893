"""Loading the files of Keras 2 with tf-keras, so that they predict what they did there.

tf-keras's safe mode leaves out HDF5 files, and in either format it imports any module and calls
any TensorFlow function that the config names. So the config is screened first.
"""

import functools
import re
import shutil
from pathlib import Path
from typing import Any

import tensorflow as tf

from ..errors import UsageError
from . import saved_model, stored
from .stored import Config, CustomObjects, Stored

_KERAS_MODULES = re.compile(
    r"builtins|(tf_)?keras(\.src)?(\.(activations|constraints|dtensor|engine|initializers|layers"
    r"|losses|metrics|mixed_precision|models|regularizers)\b[\w.]*)?|tensorflow\.python\.framework\.tensor(_spec)?"
)
# The modules of tensorflow.python that only compute.
_COMPUTING_MODULES = re.compile(
    r"tensorflow\.python\.(framework\.(constant_op|tensor_conversion)|ops\.(gen_)?(array|bincount"
    r"|bitwise|check|clip|embedding|image|linalg|manip|math|nn|override_binary|ragged|random|shape"
    r"|signal|sort|sparse|special_math|spectral|stateless_random|string|tensor_getitem|tensor_math"
    r"|weak_tensor)[\w.]*)"
)


def load(path: Path, file: Stored, custom_objects: CustomObjects, trust_lambdas: bool) -> Any:
    import tf_keras  # It takes a second, which a Keras 3 file shouldn't wait for.

    known = {*custom_objects, *tf_keras.utils.get_custom_objects()}
    for entry in stored.entries(file.config):
        _screen(entry, known, trust_lambdas)
    if file.version < (2, 10):
        custom_objects = {"MultiHeadAttention": _unmasked_attention(), **custom_objects}
    with stored.scratch_path(file) as copied:  # tf-keras also opens a zip for writing.
        shutil.copyfile(path, copied)
        return tf_keras.models.load_model(str(copied), custom_objects, False, not trust_lambdas)


def _screen(entry: Config, known: set[str], trust_lambdas: bool) -> None:
    """Refuse an entry that would run the file's code, or reach outside the model."""
    kind, config = entry.get("class_name"), entry.get("config")
    has_code = any(key.endswith("_type") and value == "lambda" for key, value in entry.items())
    if (has_code or kind == "__lambda__") and not trust_lambdas:
        raise UsageError(stored.NEEDS_TRUST)
    if kind is None or trust_lambdas:
        return
    name, module = (
        str(config if kind == "function" else entry.get("spec_name", kind)),
        entry.get("module"),
    )
    # tf-keras imports the module, unless it finds the object under this name.
    is_known = (name if kind == "function" else entry.get("registered_name", name)) in known
    if module and not is_known and ("." in name or not _KERAS_MODULES.fullmatch(str(module))):
        raise UsageError(stored.needs_import(name))
    if isinstance(config, dict) and (problem := _reach_of(str(kind), config)):
        raise UsageError(
            f"its layer {config.get('name')!r} {problem}. If you trust the file, pass "
            "--trust-lambdas."
        )


def _reach_of(kind: str, config: Config) -> str | None:
    """What a layer would do besides computing."""
    if isinstance(config.get("vocabulary"), str):
        return f"would read the file {config['vocabulary']!r}"
    if kind in ("TFOpLambda", "SlicingOpLambda") and not _only_computes(str(config["function"])):
        return f"would call tf.{config['function']}"
    if kind == "TensorFlowOpLayer" and not saved_model.only_computes(config["node_def"]["op"]):
        return f"would run the op {config['node_def']['op']}"
    member = str(config.get("attr_name") or config.get("method_name") or "")
    owner = config.get("cls_symbol", "RaggedTensor")
    if kind in ("InstanceProperty", "InstanceMethod", "ClassMethod"):
        is_member = any(hasattr(cls, member) for cls in (tf.RaggedTensor, tf.SparseTensor))
        if member.startswith("_") or not is_member or owner != "RaggedTensor":
            return f"would call {member}"
    return None


def _only_computes(symbol: str) -> bool:
    try:
        function = functools.reduce(getattr, symbol.split("."), tf)
    except AttributeError:  # Some operators have a name in TensorFlow's registry only.
        return symbol.startswith("__operators__.")
    module = str(getattr(function, "__module__", ""))
    return bool(_COMPUTING_MODULES.fullmatch(module)) and "raw_ops" not in symbol


def _unmasked_attention() -> type:
    import tf_keras

    class MultiHeadAttention(tf_keras.layers.MultiHeadAttention):
        """Before Keras 2.10, it neither used its inputs' masks nor passed one on."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.supports_masking = False

        def _compute_attention_mask(self, *_: Any, attention_mask: Any = None, **__: Any) -> Any:
            return attention_mask

    return MultiHeadAttention
