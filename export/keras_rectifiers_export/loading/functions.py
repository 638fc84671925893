"""The functions that a file may name, and where each comes from.

A file names a function by its module, and Keras would look there. We look it up here instead,
and hand it to Keras as a custom object.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from keras_rectifiers import functional

from .stored import Config, CustomObjects

Function = Callable[..., Any]

_IN_TF_NN = "crelu elu gelu leaky_relu log_softmax relu relu6 selu silu softmax softplus softsign"
_IN_TF_MATH = "abs cos erf exp l2_normalize log log1p log_sigmoid sigmoid sin sqrt square tanh"
_NO_ACTIVATIONS = ("deserialize", "get", "serialize")

# TensorFlow Addons can't be installed any more. These have its defaults.
ADDONS: CustomObjects = {
    "Addons>gelu": lambda x: functional.gelu(x, approximate=True),
    "Addons>mish": lambda x: functional.mish(x),
    "Addons>rrelu": lambda x: functional.rrelu(x, lower=1 / 8, upper=1 / 3),
}


@functools.cache
def of_tensorflow() -> dict[str, Function]:
    """By their public names and by their own, such as softmax_v2, which is what Keras stores."""
    found = {name: getattr(tf.nn, name) for name in _IN_TF_NN.split()}
    found |= {name: getattr(tf.math, name) for name in _IN_TF_MATH.split()}
    found["identity"] = tf.identity
    return found | {function.__name__: function for function in found.values()}


def activations_in(namespace: Any) -> dict[str, Function]:
    """Those of `keras.activations` or `tf_keras.activations`."""
    public = {name: item for name, item in vars(namespace).items() if not name.startswith("_")}
    return {name: x for name, x in public.items() if callable(x) and name not in _NO_ACTIVATIONS}


def is_function(entry: Config) -> bool:
    return entry.get("class_name") == "function"


def from_tensorflow(entry: Config, known: Collection[str]) -> Function | None:
    """What the entry means, if that is one of TensorFlow's activations."""
    name = str(entry.get("config"))
    is_theirs = str(entry.get("module")).partition(".")[0] == "tensorflow"
    return of_tensorflow().get(name) if is_theirs and name not in known else None


def hand_over(entry: Config, function: Function, custom_objects: CustomObjects) -> None:
    """Make the entry mean `function`, with no module in which to look for anything else."""
    key = f"{entry.get('module')}.{entry['config']}"
    custom_objects[key] = function
    entry.update(module=None, config=key, registered_name=key)
