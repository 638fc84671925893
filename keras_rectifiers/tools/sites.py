"""Finding every place where a model applies an activation."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import keras

from .. import keras_private
from . import running, slots, watching
from .copying import trial_copy_of
from .identify import inherited_name, is_stock, name_of
from .inspection import Layer, walk
from .slots import Address

Role = Literal["layer", "argument", "attribute", "code"]
_SETTING_UP = ("__init__", "build", "get_config")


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
    dtype: str | None = field(repr=False)

    @property
    def replaceable(self) -> bool:
        return self.role != "code"

    def layer_in(self, copy: Layer) -> Layer:
        """What stands in the place of `layer` in a copy of the model."""
        return functools.reduce(slots.follow, self.route, copy)


def find_sites(model: Layer, sample: Any = None) -> list[Site]:
    """Every use of an activation in `model`, once.

    A model with code of its own is run to find them: on `sample`, a batch of inputs, or on made-up
    ones. If it hasn't been built and there is no sample, only what it holds is listed.
    """
    if not has_own_code(model) or (not model.built and sample is None):
        return sites_in(model, None)
    return running.on_some_inputs(model, sample, lambda inputs: watched_sites(model, inputs)[0])


def watched_sites(model: Layer, inputs: Any) -> tuple[list[Site], watching.Observed]:
    """The sites that a run on `inputs` shows. It is a copy that runs."""
    running.build(model, inputs)
    trial = trial_copy_of(model)
    observed = watching.observe(trial, inputs)
    sites = sites_in(trial, observed)
    return [dataclasses.replace(site, layer=site.layer_in(model)) for site in sites], observed


def has_own_code(model: Layer) -> bool:
    def is_open(layer: Layer) -> bool:
        own = keras_private.attributes(layer).get("activation")
        is_custom = callable(own) and not isinstance(own, keras.Operation) and not name_of(own)
        return watching.runs_own_code(layer) or (is_custom and own is not keras.activations.linear)

    return any(map(is_open, (model, *walk(model).values())))


def sites_in(model: Layer, observed: watching.Observed | None) -> list[Site]:
    return list(_Search(observed).visit(model, "", (), False))


class _Search:
    def __init__(self, observed: watching.Observed | None) -> None:
        self.observed = observed or watching.Observed()
        self.seen: set[int] = set()

    def visit(
        self, layer: Layer, path: str, route: tuple[Address, ...], recurrent: bool
    ) -> Iterator[Site]:
        if id(layer) in self.seen:
            return
        self.seen.add(id(layer))

        def site(name: str, role: Role, slot: Address = (), given: Any = None) -> Site:
            key = (id(layer), slot) if given is None else (id(given), ())
            shape, dtype = self.observed.inputs.get(key, (None, None))
            suffix = [str(step) for step in slot] if role == "attribute" else []
            whole = "/".join([path or layer.name, *suffix])
            return Site(name, whole, layer, role, recurrent, route, slot, shape, dtype)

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
                was_run = (id(layer), address) in self.observed.called
                name = called if was_run else name_of(item)
                if name and (was_run or not _is_only_handed_on(layer, address, item)):
                    yield site(name, "attribute", address)
        fixed = set(self.observed.in_code.get(id(layer), ()))
        # A subclass with a `call` of its own does more than the activation that it extends.
        if not isinstance(layer, keras.layers.Activation) and (name := inherited_name(layer)):
            fixed.add(name)
        yield from (site(name, "code") for name in sorted(fixed))


def _is_only_handed_on(layer: Layer, address: Address, function: Any) -> bool:
    """Whether the layer gives `function` to a sublayer, and else keeps it only for its config."""
    inner = (item for child in walk(layer).values() for _, item in slots.held_by(child))
    if not any(item is function for item in inner):
        return False
    codes = [
        method.__code__
        for cls in set(type(layer).__mro__) - set(keras.Model.__mro__)
        for name, member in vars(cls).items()
        if name not in _SETTING_UP and inspect.isfunction(method := _source_of(member))
    ]
    for code in codes:  # The list grows by the functions inside each.
        codes += [item for item in code.co_consts if isinstance(item, types.CodeType)]
    return not any(address[0] in code.co_names for code in codes)


def _source_of(member: Any) -> Any:
    return inspect.unwrap(getattr(member, "fget", member))


def _has_activation_argument(layer: Layer) -> bool:
    """An RNN's `activation` is its cell's."""
    return is_stock(layer) and not isinstance(layer, keras.layers.RNN)
