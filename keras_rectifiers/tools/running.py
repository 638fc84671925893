"""Running a model once, to see which activations its own code really applies."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from . import slots
from .identify import KNOWN_NAMES, LIBRARIES, is_stock, name_of, name_of_frame, package_of
from .inspection import Layer, intercept, is_plain_model, walk
from .slots import Address

Slot = tuple[int, Address]  # The id of a layer, and an address in it.
_SIZES_TO_TRY = (2, 32, 64, 224, 256)


@dataclass
class Observed:
    """What one run showed.

    Attributes:
        in_code: By the id of a layer, the activations that are fixed in its code.
        called: The name of what each held function computed, if it is an activation, else None.
        shapes: The shape that each slot, and with an empty address each layer, was given.
    """

    in_code: dict[int, set[str]] = field(default_factory=dict)
    called: dict[Slot, str | None] = field(default_factory=dict)
    shapes: dict[Slot, tuple[int, ...]] = field(default_factory=dict)


class CannotRun(ValueError):
    """Nothing that the model accepts could be made up."""


def prepared(model: Layer, inputs: Any) -> Any:
    """`inputs` as the model itself takes them: a keras-hub task's go through its preprocessor."""
    inputs = tree.map_structure(_as_tensor, inputs)
    if getattr(model, "preprocessor", None) is None or not hasattr(model, "preprocess_samples"):
        return inputs
    if (
        isinstance(inputs, dict)
        and isinstance(model.input, dict)
        and inputs.keys() >= model.input.keys()
    ):
        return inputs
    return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(inputs))[0]


def _as_tensor(x: Any) -> Any:
    if ops.is_tensor(x):
        return x
    x = np.asarray(x)
    is_text = x.dtype.kind in "OSU"
    if is_text and keras.backend.backend() == "tensorflow":
        return ops.convert_to_tensor(x.astype(object), "string")
    return x


def observe(model: Layer, sample: Any) -> Observed:
    """In inference and in training, on `sample` or on ones. The model is left as it was."""
    if sample is not None:
        return _observe(model, prepared(model, tree.map_structure(lambda x: x[:2], sample)))
    error: Exception | str = "it hasn't been built or called"
    for inputs in _made_up_inputs(model):
        try:
            return _observe(model, inputs)
        except Exception as refusal:  # A model may refuse an input in any way it likes.
            error = refusal
    raise CannotRun(
        f"The model {model.name!r} has code of its own, and has to run once for its activations to "
        f"be found. Pass a batch of inputs as `sample`. Without one: {str(error).strip()[:300]}"
    )


def _made_up_inputs(model: Layer) -> Iterator[Any]:
    declared = getattr(model, "inputs", None)
    shapes = (model.get_build_config() or {}).get("input_shape")

    def ones(shape: Any, dtype: str, size: int) -> Any:
        sizes = [n or (size if axis else 1) for axis, n in enumerate(shape)]
        return _as_tensor(np.full(sizes, "a")) if dtype == "string" else ops.ones(sizes, dtype)

    for size in _SIZES_TO_TRY:
        if declared:
            nest = declared[0] if isinstance(model, keras.Sequential) else model.input
            yield tree.map_structure(lambda x, n=size: ones(x.shape, x.dtype, n), nest)
        for dtype in ("float32", "int32") if shapes is not None and not declared else ():
            yield tree.map_shape_structure(
                lambda s, d=dtype, n=size: ones((1, *s[1:]), d, n), shapes
            )


def _observe(model: Layer, inputs: Any) -> Observed:
    watcher = _Watcher()
    layers = [model, *walk(model, operations=True).values()]
    with contextlib.ExitStack() as stack:
        for layer in layers:
            for address, function in _functions_of(layer):
                stack.enter_context(
                    slots.lent(layer, address, watcher.spy(layer, address, function))
                )
        stack.enter_context(intercept(layers, watcher.around))
        if keras.backend.backend() == "jax":  # A compiled function isn't run again in Python.
            stack.enter_context(sys.modules["jax"].disable_jit())
        stack.callback(sys.setprofile, sys.getprofile())
        with keras.StatelessScope(collect_losses=True):
            model(inputs, training=False)
        # Training may need more than inputs, such as a larger batch.
        with contextlib.suppress(Exception), keras.StatelessScope(collect_losses=True):
            model(inputs, training=True)
    return watcher.observed


def runs_own_code(layer: Layer) -> bool:
    if type(layer) is keras.layers.Lambda:
        return not name_of(layer)
    return not is_stock(layer) and not is_plain_model(layer)


def _functions_of(layer: Layer) -> Iterable[tuple[Address, Any]]:
    if not isinstance(layer, keras.layers.Layer):
        return []
    if is_stock(layer):
        own = slots.attributes(layer).get("activation")
        is_function = callable(own) and not isinstance(own, keras.Operation)
        return (
            [(("activation",), own)] if is_function and own is not keras.activations.linear else []
        )
    held = [pair for pair in slots.held_by(layer) if not isinstance(pair[1], keras.Operation)]
    return [(address, f) for address, f in held if name_of(f) or _is_users(f)]


def _is_users(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return inspect.isfunction(function) and package_of(function.__module__) not in LIBRARIES


class _Watcher:
    """Python's profiler hook sees each call of an activation, however the code came by it."""

    def __init__(self) -> None:
        self.observed = Observed()
        self._found: list[
            list[tuple[str, Any, Any]]
        ] = []  # For each open call: name, input, output.
        self._open: Any = None  # The frame of the activation that is running.

    def _run(self, watch: bool, call: Callable[[], Any]) -> tuple[Any, list[tuple[str, Any, Any]]]:
        before = sys.getprofile()
        found: list[tuple[str, Any, Any]] = []
        self._found.append(found)
        sys.setprofile(self._profile if watch else None)
        try:
            return call(), found
        finally:
            sys.setprofile(before)
            self._found.pop()

    def around(self, layer: Layer, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._note_shape((id(layer), ()), args)
        outputs, found = self._run(runs_own_code(layer), lambda: call(*args, **kwargs))
        self._fixed_in(layer, found)
        return outputs

    def spy(self, layer: Layer, address: Address, function: Any) -> Callable[..., Any]:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            self._note_shape((id(layer), address), args)
            name = name_of(function)
            is_plain = len(args) == 1 and not kwargs
            output, found = self._run(not (name and is_plain), lambda: function(*args, **kwargs))
            # A helper that hands back exactly what one activation made of its input is that one.
            if len(found) == 1 and is_plain and found[0][1] is args[0] and found[0][2] is output:
                name, found = found[0][0], []
            elif not is_plain:  # A layer in its place couldn't take the other arguments.
                name, found = None, found or ([(name, None, None)] if name else [])
            self.observed.called[id(layer), address] = name
            self._fixed_in(layer, found)
            return output

        return stand_in

    def _note_shape(self, slot: Slot, args: Any) -> None:
        if args and hasattr(args[0], "shape"):
            self.observed.shapes.setdefault(slot, tuple(args[0].shape))

    def _fixed_in(self, layer: Layer, found: list[tuple[str, Any, Any]]) -> None:
        if found:
            self.observed.in_code.setdefault(id(layer), set()).update(name for name, _, _ in found)

    def _profile(self, frame: Any, event: str, argument: Any) -> None:
        # This runs for every call that Python makes, so the cheapest tests come first.
        if event == "call":
            if frame.f_code.co_name in KNOWN_NAMES and self._open is None:
                self._begin(frame)
        elif event == "return":
            if frame is self._open:
                self._open, (name, x, _) = None, self._found[-1].pop()
                self._found[-1].append((name, x, argument))
        elif event == "c_call" and argument.__name__ in KNOWN_NAMES and self._open is None:
            known = name_of(argument)  # PyTorch's are written in C.
            if known and package_of(argument.__module__) == "torch" and _is_called_by_user(frame):
                self._found[-1].append((known, None, None))

    def _begin(self, frame: Any) -> None:
        if (name := name_of_frame(frame)) and _is_called_by_user(frame.f_back):
            names, self._open = frame.f_code.co_varnames, frame
            self._found[-1].append((name, frame.f_locals.get(names[0]) if names else None, None))


def _is_called_by_user(frame: Any) -> bool:
    """True through decorators, and false for the softmax inside, say, dot_product_attention."""
    while (
        frame is not None and (package := package_of(frame.f_globals.get("__name__"))) in LIBRARIES
    ):
        name = frame.f_code.co_qualname
        if package != "jax" and "<locals>" not in name and not name.endswith("__call__"):
            return False
        frame = frame.f_back
    return True
