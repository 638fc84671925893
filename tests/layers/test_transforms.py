"""JAX's and TensorFlow's other ways to differentiate, and Keras's recomputation."""

import keras
import mpmath as mp
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
import reference
from backends import BACKEND, value_and_gradients
from reference import GATED, ROWS, evaluate

X = np.float32([-2.2, -0.7, 0.4, 1.9])
ELEMENTWISE = {name: (lambda name=name: kr.get(name), row) for name, row in ROWS.items()} | {
    "apl": (lambda: kr.APL(1, a_initializer=0.5, b_initializer=1.0), reference.apl([0.5], [1])),
    "Mixture": (
        lambda: kr.Mixture(["elu", kr.Swish()]),
        reference.mixture([0.5, 0.5], [ROWS["elu"], ROWS["silu"]]),
    ),
}


def case(name):
    """A function that works on each element of a vector, and its reference."""
    if name in ELEMENTWISE:
        make, row = ELEMENTWISE[name]
        layer = make()
        return lambda x: layer(x[:, None])[:, 0], row
    # The others are given a pair, of which the first is 0.25.
    layer = kr.TopK(1) if name == "TopK" else getattr(kr, name)()

    def paired(x):
        return layer(ops.stack([ops.full_like(x, 0.25), x], axis=1))[:, -1]

    if name in GATED:
        return paired, reference.mixture([0.25], [GATED[name]])
    return paired, reference.jump(0.25)


def on_jax(function, x):
    import jax

    def slope(x):
        return jax.grad(lambda x: function(x).sum())(x)

    firsts = [
        jax.jvp(function, [x], [ops.ones_like(x)])[1],
        jax.vmap(slope)(x[:, None])[:, 0],
        jax.grad(lambda x: jax.checkpoint(function)(x).sum())(x),
    ]
    return firsts, [ops.diag(jax.jacfwd(slope)(x)), ops.diag(jax.jacrev(slope)(x))]


def on_tensorflow(function, x):
    import tensorflow as tf

    def slope(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x, unconnected_gradients="zero")

    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as forward:
        y = function(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        again = function(x)
    firsts = [forward.jvp(y), ops.diag(tape.jacobian(again, x)), slope(tf.recompute_grad(function))]
    return firsts, [slope(lambda _: slope(function))]


@pytest.mark.skipif(BACKEND == "torch", reason="see test_torch_gradients")
@pytest.mark.sweep
@pytest.mark.parametrize("name", [*ELEMENTWISE, *GATED, "TopK", "Maxout"])
def test_forward_mode_batched_recomputed_and_second_derivatives(name):
    (function, row), x = case(name), ops.convert_to_tensor(X)
    function(x)
    firsts, seconds = (on_jax if BACKEND == "jax" else on_tensorflow)(function, x)
    for found in firsts:
        np.testing.assert_allclose(found, evaluate(row.derivative, X), atol=2e-6)
    for found in seconds:
        np.testing.assert_allclose(
            found, evaluate(lambda x: mp.diff(row.derivative, x), X), 0, 5e-6
        )


def gradient_matches_the_draw(make):
    """Both layers are linear in a negative input, so at −1 the gradient is minus the output."""
    with keras.RematScope(mode="full"):
        layer = make()
        layer.build((200,))
    x = -np.ones(200, "float32")
    state = [ops.convert_to_tensor(variable) for variable in layer.non_trainable_variables]

    def run(x):
        if BACKEND == "jax":
            return layer.stateless_call([], state, x, training=True)[0]
        return layer(x, training=True)

    y, gradient = value_and_gradients(run, x)
    assert y.std() > 0.01
    return np.allclose(gradient, -y)


@pytest.mark.parametrize("seed", [None, 3])
def test_rrelu_is_recomputed_rightly_wherever_dropout_is(seed):
    if BACKEND == "tensorflow":  # Keras draws again there.
        assert not gradient_matches_the_draw(lambda: layers.Dropout(0.5, seed=seed))
    else:
        assert gradient_matches_the_draw(lambda: kr.RReLU(seed=seed))
