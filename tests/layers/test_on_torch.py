"""What the layers cost on PyTorch, and that the short ways compute what the formulas do."""

import keras
import numpy as np
import pytest

import keras_rectifiers as kr
import reference
from backends import BACKEND
from reference import GATED, ROWS

if BACKEND != "torch":
    pytest.skip("needs PyTorch", allow_module_level=True)

import torch

NAMES = [*ROWS, *GATED, "TopK", "Maxout", "Mixture"]


def make(name, **options):
    if name == "TopK":
        return kr.TopK(3, **options)
    if name == "Mixture":
        return kr.Mixture(["relu", "elu", kr.Swish(**options)], **options)
    return kr.get(name, **options) if name in ROWS else getattr(kr, name)(**options)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_the_backward_pass_keeps_only_the_input_or_the_output(name, policy):
    layer, saved = make(name, dtype=policy), []
    x = normal(64, 32, dtype=getattr(torch, layer.compute_dtype))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x, training=True)
    ends = {t.untyped_storage().data_ptr() for t in (x, y)}
    # Weights don't count, nor do TopK's three places for each row.
    others = [t for t in saved if t.untyped_storage().data_ptr() not in ends and t.numel() > 3 * 64]
    assert saved and [t.nbytes for t in others] == [x.nbytes] * (name == "rrelu")


@pytest.mark.parametrize("name", [*NAMES, "l0"])
def test_no_layer_breaks_a_compiled_graph(name):
    def run(layer, wrap):
        def step(x):
            y = layer(x, training=True)
            return y, y.sum() + sum(layer.losses)

        layer(x)
        y, total = wrap(step)(x)
        return y, *torch.autograd.grad(total, [x, *(w.value for w in layer.trainable_weights)])

    def fresh():
        if name == "l0":
            return kr.JumpReLU(bandwidth=1.0, l0=0.1)
        return make(name, **({"seed": 1} if name == "rrelu" else {}))

    torch.compiler.reset()
    x = normal(8, 6)
    compiled = run(fresh(), lambda step: torch.compile(step, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(compiled, run(fresh(), lambda step: step))


SAME_IN_TRAINING = [name for name in ROWS if name not in ("rrelu", "trec")]


@pytest.mark.parametrize("name", SAME_IN_TRAINING)
def test_second_derivatives(name):
    x = torch.tensor([-2.2, -0.7, 0.4, 1.9], requires_grad=True)
    (slope,) = torch.autograd.grad(kr.get(name)(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad((slope + 0 * x).sum(), x)
    expected = reference.evaluate(lambda x: reference.mp.diff(ROWS[name].derivative, x), x.tolist())
    np.testing.assert_allclose(curvature, expected, atol=2e-6)


@pytest.mark.parametrize("name", GATED)
def test_second_derivatives_of_a_gated_unit(name):
    x = torch.tensor([[1.5, 0.8]], requires_grad=True)
    (slope,) = torch.autograd.grad(make(name)(x).sum(), x, create_graph=True)
    (mixed,) = torch.autograd.grad(slope[0, 0], x)
    np.testing.assert_allclose(mixed, [[0, float(GATED[name].derivative(0.8))]], atol=1e-6)


@pytest.mark.parametrize("name", SAME_IN_TRAINING)
def test_gradients_per_example(name):
    x = normal(5)
    function = getattr(kr.functional, name, None) or kr.get(name).call
    expected = reference.evaluate(ROWS[name].derivative, x.tolist())
    np.testing.assert_allclose(
        torch.func.vmap(torch.func.grad(function))(x).detach(), expected, atol=5e-6
    )


TYPED = {
    "prelu": lambda x, a: torch.where(x > 0, x, a * x),
    "swish": lambda x, b: x * torch.sigmoid(b * x),
    "star_relu": lambda x, s, b: s * x.relu() ** 2 + b,
    "xielu": lambda x, p, n: (
        torch.where(x > 0, p.exp().log1p() * x**2, (0.5 + n.exp().log1p()) * (x.expm1() - x))
        + x / 2
    ),
}


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("name", TYPED)
def test_a_large_strided_tensor_and_the_gradients_of_weights(name, axis):
    x, layer = normal(70, 90, 101).transpose(0, 1), kr.get(name, axis=axis)
    layer(x)
    layer.set_weights([np.random.uniform(0.5, 1.5, w.shape) for w in layer.weights])
    given = [x, *(weight.value for weight in layer.weights)]
    shape = [-1 if axis is not None and a == axis % 3 else 1 for a in range(3)]
    y, expected = layer(x), TYPED[name](x.double(), *(w.double().view(shape) for w in given[1:]))
    torch.testing.assert_close(y, expected.float())
    upstream = torch.rand_like(y)
    found, wanted = (torch.autograd.grad(z, given, upstream.to(z.dtype)) for z in (y, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_function_without_a_written_derivative_keeps_only_its_input(policy):
    from keras_rectifiers.activations.dispatch import activation

    @activation(widen=True)
    def bent(x):
        return x * keras.ops.tanh(keras.ops.exp(x))

    x, saved = normal(600, 600, dtype=getattr(torch, policy.removeprefix("mixed_"))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = bent(x)
    assert [t.data_ptr() for t in saved] == [x.data_ptr()]
    wide = x.double()
    expected = (wide * wide.exp().tanh()).sum()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected, x))
