"""Running and differentiating a function on whichever backend Keras uses."""

import subprocess
import sys

import keras
import pytest
from keras import ops

BACKEND = keras.backend.backend()
MODES = {"tensorflow": ["eager", "graph", "xla"], "jax": ["eager", "xla"], "torch": ["eager"]}[
    BACKEND
]
OLD_KERAS = keras.version().startswith("3.15")
tensorflow_only = pytest.mark.skipif(BACKEND != "tensorflow", reason="needs the TensorFlow backend")


def skip_without_channels_first():
    """On a CPU, older TensorFlow has those convolutions only where it uses oneDNN."""
    try:
        ops.conv(ops.ones((1, 1, 1, 1)), ops.ones((1, 1, 1, 1)), data_format="channels_first")
    except Exception as error:
        if "only supports the NHWC" not in str(error):
            raise
        pytest.skip("Keras itself can't run this here")


def value_and_gradients(function, *arrays, mode="eager", upstream=1.0):
    """NumPy arrays: function(*arrays), then the gradient of its sum for each array."""
    tensors = [ops.convert_to_tensor(array, array.dtype.name) for array in arrays]
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def run(*xs):
            with tf.GradientTape() as tape:
                tape.watch(xs)
                y = function(*xs)
            return y, *tape.gradient(y, xs, tf.ones_like(y) * upstream)

        if mode != "eager":
            run = tf.function(run, jit_compile=mode == "xla", autograph=False)
    elif BACKEND == "jax":
        import jax

        def run(*xs):
            y, pull_back = jax.vjp(function, *xs)
            return y, *pull_back(jax.numpy.full_like(y, upstream))

        if mode == "xla":
            run = jax.jit(run)
    else:
        import torch

        def run(*xs):
            y = function(*(x.requires_grad_() for x in xs))
            return y, *torch.autograd.grad(y, xs, torch.full_like(y, upstream))

    return [ops.convert_to_numpy(result) for result in run(*tensors)]


def run_python(*arguments, **options):
    """The output of a new interpreter, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
