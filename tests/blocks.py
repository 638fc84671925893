"""A gated feed-forward block as users write it, with each way of holding its activation."""

import functools

import keras
from keras import layers, ops

import keras_rectifiers as kr


def helper(x):
    return keras.activations.get("silu")(x)


# What the block holds, and how it gets from that to the activation.
SPELLINGS = {
    "our_layer": (kr.SiLU, lambda held: held),
    "keras_layer": (lambda: layers.Activation("silu"), lambda held: held),
    "function": (lambda: keras.activations.silu, lambda held: held),
    "op": (lambda: ops.silu, lambda held: held),
    "our_function": (lambda: kr.functional.silu, lambda held: held),
    "partial": (lambda: functools.partial(ops.silu), lambda held: held),
    "helper": (lambda: helper, lambda held: held),
    "list": (lambda: [3, ops.silu], lambda held: held[1]),
    "tuple_of_layers": (lambda: (kr.SiLU(),), lambda held: held[0]),
    "dict": (lambda: {"gate": [ops.silu]}, lambda held: held["gate"][0]),
    "argument": (lambda: None, lambda held: ops.copy),
}


@keras.saving.register_keras_serializable("tests")
class FeedForward(keras.Model):
    def __init__(self, spelling, **kwargs):
        super().__init__(**kwargs)
        self.spelling, self.held = spelling, SPELLINGS[spelling][0]()
        self.gate = layers.Dense(5, "silu" if spelling == "argument" else None)
        self.up, self.down = layers.Dense(5), layers.Dense(4)

    def build(self, shape):
        self.gate.build(shape)
        self.up.build(shape)
        self.down.build((*shape[:-1], 5))

    def call(self, x):
        return self.down(SPELLINGS[self.spelling][1](self.held)(self.gate(x)) * self.up(x))

    def get_config(self):
        return super().get_config() | {"spelling": self.spelling}
