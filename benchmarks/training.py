"""Forward plus backward through each layer, beside its peer, on the backend that Keras uses.

KERAS_BACKEND=torch python benchmarks/training.py [--modes eager] [NAME ...]
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_rectifiers as kr
import peers
from timing import interleaved, print_table

BACKEND = keras.backend.backend()
MODES = {"torch": ["eager", "compiled"], "tensorflow": ["graph", "xla"], "jax": ["xla"]}[BACKEND]
SHAPES = {"small": (64, 256), "large": (2048, 2048)}
POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16"}
NAMES = [*kr.names(), "SwiGLU", "GEGLU", "ReGLU", "TopK", "Maxout", "Mixture"]
ARGUMENTS = {"TopK": [peers.K], "Mixture": [peers.PARTS]}

# One step, and the bytes that its backward pass keeps besides the input and the output.
Step = tuple[Callable[[], object], int]


def torch_step(layer: Any, x: Any, upstream: Any, mode: str) -> Step:
    import torch

    wanted = [x.requires_grad_(), *(weight.value for weight in layer.trainable_weights)]
    forward = functools.partial(layer, training=True)
    if mode == "compiled":
        torch.compiler.reset()
        forward = torch.compile(forward, fullgraph=True)
    saved: list[Any] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = forward(x)
    kept = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    kept |= {t.untyped_storage().data_ptr(): 0 for t in (x, y)}

    def run() -> None:
        torch.autograd.grad(forward(x), wanted, upstream)
        if x.is_cuda:
            torch.cuda.synchronize()

    return run, sum(kept.values())


def jax_step(layer: Any, x: Any, upstream: Any, mode: str) -> Step:
    import jax

    weights, state = (
        [v.value for v in vs] for vs in (layer.trainable_variables, layer.non_trainable_variables)
    )

    def forward(x: Any, weights: Any, state: Any) -> Any:
        return jax.vjp(lambda x, w: layer.stateless_call(w, state, x, training=True)[0], x, weights)

    @jax.jit
    def run(x: Any, weights: Any, state: Any, upstream: Any) -> Any:
        y, pull_back = forward(x, weights, state)
        return y, pull_back(upstream)

    arguments = (x, weights, state, upstream)
    scratch = run.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    return lambda: jax.block_until_ready(run(*arguments)), scratch


def tensorflow_step(layer: Any, x: Any, upstream: Any, mode: str) -> Step:
    import tensorflow as tf

    @tf.function(jit_compile=mode == "xla", autograph=False)
    def run(x: Any, upstream: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, [x, *layer.trainable_weights], upstream)

    graph = run.get_concrete_function(x, upstream).graph
    backward = {op for op in graph.get_operations() if op.name.startswith("gradient_tape")}
    ends = {tensor.name for tensor in (*graph.inputs, graph.outputs[0].op.inputs[0])}
    kept = {t.name: t for op in backward for t in op.inputs if t.op not in backward}
    sizes = [(t.shape.num_elements() or 0) * t.dtype.size for n, t in kept.items() if n not in ends]
    return functools.partial(run, x, upstream), sum(sizes)


def measure(name: str, peer: peers.Peer, mode: str, dtype: str, size: str) -> tuple[float, str]:
    """Our time as a multiple of the peer's, and what each keeps, in sizes of the input."""
    step = {"torch": torch_step, "jax": jax_step, "tensorflow": tensorflow_step}[BACKEND]
    rng, policy = np.random.default_rng(0), POLICIES[dtype]
    x = ops.cast(rng.normal(size=SHAPES[size]).astype("float32"), dtype)
    make = functools.partial(kr.get, name) if name in kr.names() else getattr(kr, name)
    ours = make(*ARGUMENTS.get(name, ()), dtype=policy)
    upstream = ops.cast(rng.normal(size=ours(x).shape).astype("float32"), dtype)
    theirs = peers.Typed(peer, tuple(ours.weights[0].shape) if ours.weights else (), dtype=policy)
    theirs(x)
    run_theirs, they_keep = step(theirs, x, upstream, "eager" if BACKEND == "torch" else mode)
    run_ours, we_keep = step(ours, x, upstream, mode)
    times = interleaved({"theirs": run_theirs, "ours": run_ours}, 100 if size == "small" else 11)
    unit = math.prod(x.shape) * (4 if dtype == "float32" else 2)
    return times["ours"] / times["theirs"], f"{we_keep / unit:.1f} / {they_keep / unit:.1f}"


def table(names: list[str], mode: str) -> None:
    known = peers.in_torch() if BACKEND == "torch" else peers.in_keras()
    columns = [(dtype, size) for dtype in POLICIES for size in SHAPES]
    found = {n: [measure(n, known[n], mode, *column) for column in columns] for n in names}
    rows: list[list[object]] = []
    for is_native, label in ((True, "op"), (False, "formula")):
        group = {n: cells for n, cells in found.items() if known[n].is_native == is_native}
        for name, cells in group.items():
            rows.append([f"`{name}`", label, *(t for t, _ in cells), cells[1][1], cells[3][1]])
        by_column = zip(*group.values(), strict=True)
        means = [statistics.geometric_mean(t for t, _ in column) for column in by_column]
        rows += [["Geometric mean", label, *means, "", ""]] if group else []
    print(f"{BACKEND}, {mode}: our time ÷ the peer's, and what we keep / what it keeps\n")
    header = [*(", ".join(column) for column in columns), *(f"Keeps, {d}" for d in POLICIES)]
    print_table(["Layer", "Peer", *header], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    options = parser.parse_args()
    for mode in options.modes:
        table(options.names, mode)
