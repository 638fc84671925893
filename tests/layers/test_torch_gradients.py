"""Each layer against its formula typed in torch, in each way that torch differentiates."""

import pytest

import keras_rectifiers as kr
from backends import BACKEND

if BACKEND != "torch":
    pytest.skip("needs PyTorch", allow_module_level=True)

import torch
from torch.autograd import forward_ad, functional, grad
from torch.nn import functional as f
from torch.utils.checkpoint import checkpoint


def jump(x, theta):
    pull = (((x - theta).abs() < 0.5) * -theta).detach()
    return x * (x > theta) + (theta - theta.detach()) * pull


def xielu(x, p, n):
    left = (0.5 + f.softplus(n)) * (x.clamp(max=0).expm1() - x)
    return torch.where(x > 0, f.softplus(p) * x * x, left) + x / 2


def top_k(x):
    return x.relu() * (x >= x.topk(3).values[..., -1:])


def mixture(x, weight, beta):
    shares = weight.softmax(0)
    return shares[0] * f.elu(x) + shares[1] * x * (beta * x).sigmoid()


def named(name, formula, **options):
    return lambda **kw: kr.get(name, **options, **kw), formula


# By name: what makes the layer, and its formula of x and the weights.
TYPED = {
    name: named(name, getattr(f, name))
    for name in ("relu", "leaky_relu", "softplus", "elu", "silu", "gelu", "mish", "relu6", "selu")
} | {
    "celu": named("celu", lambda x: torch.where(x > 0, x, 0.5 * (2 * x).expm1()), alpha=0.5),
    "rrelu": named("rrelu", lambda x: f.leaky_relu(x, 11 / 48)),
    "trec": named("trec", lambda x: x * (x > 0.5), threshold=0.5, keep_threshold=True),
    "dsilu": named("dsilu", lambda x: x.sigmoid() * (1 + x * (1 - x.sigmoid()))),
    "eswish": named("eswish", lambda x: 1.25 * x * x.sigmoid()),
    "flatten_t_swish": named("flatten_t_swish", lambda x: x.relu() * x.sigmoid() - 0.2),
    "gelu_tanh": named("gelu_tanh", lambda x: f.gelu(x, approximate="tanh")),
    "gelu_sigmoid": named("gelu_sigmoid", lambda x: x * (1.702 * x).sigmoid()),
    "squared_relu": named("squared_relu", lambda x: x.relu() ** 2),
    "hard_swish": named("hard_swish", lambda x: x * (x + 3).clamp(0, 6) / 6),
    "prelu": named("prelu", lambda x, a: torch.where(x > 0, x, a * x), axis=-1),
    "swish": named("swish", lambda x, b: x * (b * x).sigmoid()),
    "star_relu": named("star_relu", lambda x, s, b: s * x.relu() ** 2 + b),
    "jump_relu": named("jump_relu", jump, bandwidth=1.0),
    "xielu": named("xielu", xielu),
    "apl": named("apl", lambda x, a, b: x.relu() + sum(a[n] * (b[n] - x).relu() for n in (0, 1))),
    "SwiGLU": (kr.SwiGLU, lambda x: x[..., :3] * f.silu(x[..., 3:])),
    "GEGLU": (kr.GEGLU, lambda x: x[..., :3] * f.gelu(x[..., 3:])),
    "ReGLU": (kr.ReGLU, lambda x: x[..., :3] * x[..., 3:].relu()),
    "Gated": (
        lambda **kw: kr.Gated(kr.Swish(**kw), **kw),
        lambda x, b: x[..., :3] * x[..., 3:] * (b * x[..., 3:]).sigmoid(),
    ),
    "TopK": (lambda **kw: kr.TopK(3, **kw), top_k),
    "Maxout": (kr.Maxout, lambda x: torch.maximum(x[..., ::2], x[..., 1::2])),
    "Mixture": (lambda **kw: kr.Mixture(["elu", kr.Swish(**kw)], **kw), mixture),
}


def loss(y):
    return (y.sin() * torch.linspace(0.5, 1.5, y.shape[-1])).sum()


def twice(layer, x, *weights):
    """As in a recurrent cell. The units that narrow x get their width back."""
    y = layer(x, *weights)
    return layer(y.repeat(1, x.shape[-1] // y.shape[-1]) * 0.7 + 0.3 * x.flip(-1), *weights)


def shared(layer, *given):
    return grad(loss(twice(layer, *given)), given)


def parameters_from_the_input(layer, x, *weights):
    y = layer(x, *(weight * x.mean().exp() for weight in weights))
    return grad(loss(y), [x, *weights], create_graph=True)


def penalty(layer, *given):
    first = grad(loss(twice(layer, *given)), given, create_graph=True)
    return first, grad(sum(g.square().sum() for g in first), given, materialize_grads=True)


def forward_mode(layer, *given):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(each.detach(), each.detach().cos()) for each in given]
        return tuple(forward_ad.unpack_dual(twice(layer, *duals)))


def vectorized_jacobian(layer, *given):
    return functional.jacobian(layer, given, vectorize=True)


def vectorized_hessian(layer, *given):
    return functional.hessian(lambda *xs: loss(layer(*xs)), given, vectorize=True)


def func(layer, x, *weights):
    def one(x, weights):
        return loss(layer(x[None], *weights))

    per_example = torch.func.vmap(torch.func.grad(one, (0, 1)), (0, None))(x, weights)
    return per_example, torch.func.hessian(one)(x[0], weights)


def checkpointed(layer, *given):
    return grad(loss(checkpoint(twice, layer, *given, use_reentrant=False)), given)


def checkpointed_reentrant(layer, *given):
    given = [each.detach().requires_grad_() for each in given]
    loss(checkpoint(twice, layer, *given, use_reentrant=True)).backward()
    return [each.grad for each in given]


def backward_twice(layer, *given):
    total = loss(layer(*given))
    return grad(total, given, retain_graph=True), grad(total, given)


WAYS = [
    shared,
    parameters_from_the_input,
    penalty,
    forward_mode,
    vectorized_jacobian,
    vectorized_hessian,
    func,
    checkpointed,
    checkpointed_reentrant,
    backward_twice,
]


def prepared(name, dtype="float64"):
    """The layer, as a function of x and its weights too, and values for those."""
    layer, generator = TYPED[name][0](dtype=dtype), torch.Generator().manual_seed(0)
    x = torch.randn(4, 6, generator=generator, dtype=getattr(torch, dtype))
    layer(x)
    weights = [torch.rand(w.shape, generator=generator, dtype=x.dtype) for w in layer.weights]
    state = [variable.value for variable in layer.non_trainable_variables]

    def stateless(x, *weights):
        return layer.stateless_call(list(weights), state, x)[0]

    return layer, stateless, [each.requires_grad_() for each in (x, *weights)]


def test_every_activation_is_typed():
    assert set(kr.names()) < set(TYPED)


@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)
@pytest.mark.parametrize("name", TYPED)
def test_with_weights_that_are_passed_in(name, way):
    _, stateless, given = prepared(name)
    torch.testing.assert_close(way(stateless, *given), way(TYPED[name][1], *given))


@pytest.mark.parametrize("way", [shared, penalty, checkpointed], ids=lambda way: way.__name__)
@pytest.mark.parametrize("name", TYPED)
def test_with_its_own_weights(name, way):
    layer, _, (x, *weights) = prepared(name)
    layer.set_weights([weight.detach().numpy() for weight in weights])
    found = way(lambda x, *_: layer(x), x, *(weight.value for weight in layer.weights))
    torch.testing.assert_close(found, way(TYPED[name][1], x, *weights))


@pytest.mark.parametrize("name", TYPED)
def test_under_autocast(name):
    _, stateless, (x, *weights) = prepared(name, "float32")

    def run(layer):
        with torch.autocast("cpu", torch.bfloat16):
            y = layer((x @ torch.eye(6)).float(), *weights)
        return y.float(), grad(loss(y.float()), [x, *weights])

    torch.testing.assert_close(run(stateless), run(TYPED[name][1]), rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("seed", [None, 3])
def test_a_checkpoint_draws_the_same_slopes_again(seed, reentrant):
    layer, seen = kr.RReLU(seed=seed), []
    for _ in range(2):
        x = torch.full((40,), -1.0, requires_grad=True)
        y = checkpoint(
            lambda x: layer(layer(x, training=True), training=True), x, use_reentrant=reentrant
        )
        y.sum().backward()
        torch.testing.assert_close(x.grad, -y)
        seen.append(y)
    assert not torch.equal(*seen)
