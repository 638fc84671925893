"""Forward plus backward through each layer, against Keras's built-in."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from keras import layers

import networks
from timing import interleaved, print_table

BUILT_IN = [
    "relu",
    "leaky_relu",
    "softplus",
    "elu",
    "silu",
    "gelu_tanh",
    "prelu",
    "mish",
    "hard_swish",
]
RIVALS: dict[str, networks.Make] = {name: networks.BASELINES[name] for name in BUILT_IN}
RIVALS |= {"gelu": lambda: layers.Activation("gelu"), "rrelu": lambda: layers.Dropout(0.5)}


def step(layer: Any, xla: bool) -> Callable[[], object]:
    x, upstream = tf.random.normal((1024, 1024), seed=0), tf.random.normal((1024, 1024), seed=1)
    layer(x)

    @tf.function(jit_compile=xla, autograph=False)
    def run(x: Any, upstream: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, [x, *layer.trainable_weights], upstream)

    return functools.partial(run, x, upstream)


def ratio(name: str, xla: bool) -> float:
    times = interleaved(
        {"keras": step(RIVALS[name](), xla), "ours": step(networks.ours(name)(), xla)}, 100
    )
    return times["ours"] / times["keras"]


if __name__ == "__main__":
    threads = int(sys.argv[1])
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    print(f"Training step, ours ÷ Keras's (RReLU against Dropout), {threads} thread(s)\n")
    print_table(
        ["Layer", "Graph", "XLA"], [[f"`{n}`", ratio(n, False), ratio(n, True)] for n in RIVALS]
    )
