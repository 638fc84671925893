"""What one would train with in place of each layer: the backend's op, or else the typed formula."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import activations, ops

K = 32  # For TopK.
PARTS = ["relu", "elu", "gelu"]  # For Mixture.


class Peer(NamedTuple):
    formula: Callable[..., Any]
    weights: tuple[float, ...] = ()
    is_native: bool = False
    is_seeded: bool = False


class Typed(keras.layers.Layer):
    """A peer as a Keras layer, with weights of the shape that ours have."""

    def __init__(self, peer: Peer, shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.formula = peer.formula
        self.seeds = [keras.random.SeedGenerator(0)] if peer.is_seeded else []
        self.learned = [
            self.add_weight(shape, keras.initializers.Constant(start)) for start in peer.weights
        ]

    def call(self, x: Any, training: bool = False) -> Any:
        y = self.formula(x, *(weight.value for weight in self.learned), *self.seeds)
        return y if y.dtype == x.dtype else ops.cast(y, x.dtype)


def in_keras() -> dict[str, Peer]:
    def gated(activation: Any) -> Peer:
        def formula(x: Any) -> Any:
            value, gate = ops.split(x, 2, axis=-1)
            return value * activation(gate)

        return Peer(formula)

    def rrelu(x: Any, seed: Any) -> Any:
        return ops.where(x > 0, x, x * keras.random.uniform(x.shape, 1 / 8, 1 / 3, x.dtype, seed))

    def dsilu(x: Any) -> Any:
        s = ops.sigmoid(x)
        return s * (1 + x * (1 - s))

    def jump(x: Any, t: Any) -> Any:
        near = ops.stop_gradient(ops.cast(ops.abs(x - t) < 0.0005, x.dtype) * t * -1000)
        return ops.where(x > t, x, 0) + (t - ops.stop_gradient(t)) * near

    def xielu(x: Any, p: Any, n: Any) -> Any:
        left = (0.5 + ops.softplus(n)) * (ops.expm1(ops.minimum(x, 0)) - x)
        return ops.where(x > 0, ops.softplus(p) * x * x, left) + 0.5 * x

    def apl(x: Any, a: Any, b: Any) -> Any:
        return ops.relu(x) + a[0] * ops.relu(b[0] - x) + a[1] * ops.relu(b[1] - x)

    def mixture(x: Any, weight: Any) -> Any:
        s = ops.softmax(weight)
        return s[0] * ops.relu(x) + s[1] * ops.elu(x) + s[2] * ops.gelu(x, approximate=False)

    def top_k(x: Any) -> Any:  # It keeps every value that ties with the last.
        return ops.where(x >= ops.top_k(x, K)[0][..., -1:], ops.relu(x), 0)

    built_in = ("relu", "softplus", "elu", "silu", "gelu", "mish", "relu6", "selu", "celu")
    return {name: Peer(getattr(activations, name), is_native=True) for name in built_in} | {
        "leaky_relu": Peer(lambda x: activations.leaky_relu(x, 0.01), is_native=True),
        "gelu_tanh": Peer(lambda x: activations.gelu(x, approximate=True), is_native=True),
        "hard_swish": Peer(activations.hard_silu, is_native=True),
        "prelu": Peer(lambda x, a: ops.relu(x) - a * ops.relu(-x), (0.25,)),
        "rrelu": Peer(rrelu, is_seeded=True),
        "trec": Peer(lambda x: ops.where(x > 1, x, 0)),
        "dsilu": Peer(dsilu),
        "eswish": Peer(lambda x: 1.25 * ops.silu(x)),
        "flatten_t_swish": Peer(lambda x: ops.where(x >= 0, ops.silu(x) - 0.2, -0.2)),
        "gelu_sigmoid": Peer(lambda x: x * ops.sigmoid(1.702 * x)),
        "squared_relu": Peer(lambda x: ops.square(ops.relu(x))),
        "swish": Peer(lambda x, b: x * ops.sigmoid(b * x), (1.0,)),
        "star_relu": Peer(lambda x, s, b: s * ops.square(ops.relu(x)) + b, (0.89, -0.45)),
        "jump_relu": Peer(jump, (0.001,)),
        "xielu": Peer(xielu, (0.2, -1.05)),
        "apl": Peer(apl, (0.1, 0.3)),
        "Mixture": Peer(mixture, (0.0,)),
        "Maxout": Peer(lambda x: ops.max(ops.reshape(x, (x.shape[0], -1, 2)), axis=-1)),
        "SwiGLU": gated(activations.silu),
        "GEGLU": gated(activations.gelu),
        "ReGLU": gated(activations.relu),
        "TopK": Peer(top_k),
    }


def in_torch() -> dict[str, Peer]:
    import torch
    from torch.nn import functional as f

    def gated(activation: Any) -> Peer:
        def formula(x: Any) -> Any:
            value, gate = x.chunk(2, -1)
            return value * activation(gate)

        return Peer(formula)

    def dsilu(x: Any) -> Any:
        s = x.sigmoid()
        return s * (1 + x * (1 - s))

    def jump(x: Any, t: Any) -> Any:
        near = ((x - t).abs() < 0.0005).detach() * (t.detach() * -1000)
        return x * (x > t) + (t - t.detach()) * near

    def xielu(x: Any, p: Any, n: Any) -> Any:
        left = (0.5 + f.softplus(n)) * (x.clamp(max=0).expm1() - x)
        return torch.where(x > 0, f.softplus(p) * x * x, left) + 0.5 * x

    def apl(x: Any, a: Any, b: Any) -> Any:
        return x.relu() + a[0] * (b[0] - x).relu() + a[1] * (b[1] - x).relu()

    def mixture(x: Any, weight: Any) -> Any:
        s = weight.softmax(0)
        return s[0] * x.relu() + s[1] * f.elu(x) + s[2] * f.gelu(x)

    def top_k(x: Any) -> Any:  # It takes any of several equal values.
        values, places = x.topk(K, sorted=False)
        return torch.zeros_like(x).scatter(-1, places, values.relu())

    built_in = ("relu", "leaky_relu", "softplus", "elu", "silu", "gelu", "mish", "relu6", "selu")
    return {name: Peer(getattr(f, name), is_native=True) for name in (*built_in, "celu")} | {
        "gelu_tanh": Peer(lambda x: f.gelu(x, approximate="tanh"), is_native=True),
        "hard_swish": Peer(f.hardswish, is_native=True),
        "prelu": Peer(f.prelu, (0.25,), is_native=True),
        "rrelu": Peer(lambda x: f.rrelu(x, training=True), is_native=True),
        "trec": Peer(lambda x: f.threshold(x, 1, 0), is_native=True),
        "dsilu": Peer(dsilu),
        "eswish": Peer(lambda x: 1.25 * f.silu(x)),
        "flatten_t_swish": Peer(lambda x: torch.where(x >= 0, f.silu(x) - 0.2, -0.2)),
        "gelu_sigmoid": Peer(lambda x: x * torch.sigmoid(1.702 * x)),
        "squared_relu": Peer(lambda x: x.relu().square()),
        "swish": Peer(lambda x, b: x * torch.sigmoid(b * x), (1.0,)),
        "star_relu": Peer(lambda x, s, b: s * x.relu().square() + b, (0.89, -0.45)),
        "jump_relu": Peer(jump, (0.001,)),
        "xielu": Peer(xielu, (0.2, -1.05)),
        "apl": Peer(apl, (0.1, 0.3)),
        "Mixture": Peer(mixture, (0.0,)),
        "Maxout": Peer(lambda x: x.unflatten(-1, (-1, 2)).amax(-1)),
        "SwiGLU": gated(f.silu),
        "GEGLU": gated(f.gelu),
        "ReGLU": gated(f.relu),
        "TopK": Peer(top_k),
    }
