"""Finding every place where a model applies an activation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import keras

from . import running, slots
from .identify import is_stock, name_of
from .inspection import Layer, walk
from .slots import Address

Role = Literal["layer", "argument", "attribute", "code"]


@dataclass(frozen=True)
class Site:
    """One use of an activation.

    Attributes:
        name: What it computes, such as "relu", "relu6" or "gelu_tanh". A function that we don't
            know is "custom".
        path: The name of `layer`, after those of the layers and models that hold it. For an
            attribute, its name follows.
        layer: The activation layer, or the layer that applies the activation.
        role: "layer" if `layer` is the activation, "argument" for its `activation=`, "attribute"
            for a function that it holds, and "code" if its own code calls one.
        recurrent: Whether it is applied at every step of an RNN.
    """

    name: str
    path: str
    layer: Layer
    role: Role
    recurrent: bool
    # The way from the model to `layer`, one address for each holder, and on to the function.
    route: tuple[Address, ...] = field(repr=False)
    slot: Address = field(repr=False)
    shape: tuple[int, ...] | None = field(repr=False)  # Of its input, if the model was run.

    @property
    def replaceable(self) -> bool:
        return self.role != "code"


def find_sites(model: Layer, sample: Any = None) -> list[Site]:
    """Every use of an activation in `model`, once.

    A model with code of its own is run to find them: on `sample`, a batch of inputs, or on ones.
    If it hasn't been built and there is no sample, only what it holds is listed.
    """
    if not model.built and sample is None:
        return sites_in(model, None)
    return sites_in(model, running.observe(model, sample) if has_own_code(model) else None)


def has_own_code(model: Layer) -> bool:
    def is_open(layer: Layer) -> bool:
        own = slots.attributes(layer).get("activation")
        is_custom = callable(own) and not isinstance(own, keras.Operation) and not name_of(own)
        return running.runs_own_code(layer) or (is_custom and own is not keras.activations.linear)

    return any(map(is_open, (model, *walk(model).values())))


def sites_in(model: Layer, observed: running.Observed | None) -> list[Site]:
    return list(_Search(observed).visit(model, "", (), False))


class _Search:
    def __init__(self, observed: running.Observed | None) -> None:
        self.ran, self.observed = observed is not None, observed or running.Observed()
        self.seen: set[int] = set()

    def visit(
        self, layer: Layer, path: str, route: tuple[Address, ...], recurrent: bool
    ) -> Iterator[Site]:
        if id(layer) in self.seen:
            return
        self.seen.add(id(layer))

        def site(name: str, role: Role, slot: Address = (), given: Any = None) -> Site:
            shape = self.observed.shapes.get(
                (id(layer), slot) if given is None else (id(given), ())
            )
            suffix = [str(step) for step in slot] if role == "attribute" else []
            return Site(
                name,
                "/".join([path or layer.name, *suffix]),
                layer,
                role,
                recurrent,
                route,
                slot,
                shape,
            )

        if name := name_of(layer):
            yield site(name, "layer")
            return
        if not isinstance(layer, keras.layers.Layer):
            return
        recurrent_inside = recurrent or isinstance(layer, keras.layers.RNN)
        for address, item in slots.held_by(layer):
            called = self.observed.called.get((id(layer), address))
            is_argument = address == ("activation",) and _has_activation_argument(layer)
            if is_argument and isinstance(item, keras.Operation) and name_of(item):
                yield site(str(name_of(item)), "argument", address, item)
                continue
            if is_argument and item is not keras.activations.linear:
                role: Role = "layer" if type(layer) is keras.layers.Activation else "argument"
                yield site(
                    called or name_of(item) or "custom", role, () if role == "layer" else address
                )
            if address[0] == "recurrent_activation":
                continue
            if isinstance(item, keras.Operation):
                inner_path = f"{path}/{item.name}" if path else item.name
                yield from self.visit(item, inner_path, (*route, address), recurrent_inside)
            elif not is_argument and not is_stock(layer):
                name = called if self.ran else name_of(item)
                if name:
                    yield site(name, "attribute", address)
        yield from (site(name, "code") for name in sorted(self.observed.in_code.get(id(layer), ())))


def _has_activation_argument(layer: Layer) -> bool:
    """An RNN's `activation` is its cell's."""
    return is_stock(layer) and not isinstance(layer, keras.layers.RNN)
