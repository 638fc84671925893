"""Measuring how much of a difference rounding alone can explain, by asking Keras itself."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import ml_dtypes
import numpy as np
from keras import ops, tree

from keras_rectifiers import find_sites
from keras_rectifiers.tools.inspection import intercept

from ..source import Source
from .cases import Case

# dtype: (default rtol, the relative error that one layer's arithmetic can plausibly make)
LIMITS = {
    "float64": (1e-12, 4e-15),
    "float32": (1e-5, 2e-6),
    "float16": (4e-3, 1e-3),
    "bfloat16": (3e-2, 8e-3),
}
_SEEDS = 4
_NOT_ELEMENTWISE = ("softmax", "log_softmax", "sparsemax")


def is_float_tensor(value: Any) -> bool:
    return ops.is_tensor(value) and keras.backend.is_float_dtype(value.dtype)


def nudged_runs(source: Source, case: Case, dtype: str) -> Iterator[list[np.ndarray]]:
    """The model's outputs with every layer's input moved by a few roundings, one way and back.

    Depth amplifies such noise as it does a right file's rounding, and a value within rounding of
    a jump lands on each side of it in turn.
    """
    for seed in range(_SEEDS):
        for sign in (1, -1):
            nudger = _Nudger(dtype, sign, seed)
            layers = [x for x in source.layers.values() if not isinstance(x, keras.Model)]
            inputs = [nudger.nudge(ops.convert_to_tensor(x)) for x in case.inputs]
            with intercept(layers, nudger.around), _inexact_activations(source, nudger):
                outputs = source.run(inputs)
            yield [np.asarray(nudger.nudge(ops.convert_to_tensor(y))) for y in outputs]


@contextlib.contextmanager
def _inexact_activations(source: Source, nudger: "_Nudger") -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for site in find_sites(source.model):
            blur = functools.partial(nudger.blur, site.name)
            if site.name in _NOT_ELEMENTWISE or site.role == "code":
                continue
            if site.role == "layer":
                stack.enter_context(intercept([site.layer], blur))
            else:
                attributes, activation = site.layer.__dict__, site.layer.activation
                stack.callback(attributes.__setitem__, "activation", activation)
                attributes["activation"] = functools.partial(blur, site.layer, activation)
        yield


class _Nudger:
    def __init__(self, dtype: str, sign: int, seed: int) -> None:
        self.sign, self.rng = sign, np.random.default_rng(seed)
        self.per_layer = LIMITS[dtype][1]
        # onnxruntime pools by adding one term at a time, half types in float32, and similar
        # terms all round the same way.
        self.per_term = float(np.finfo("float64" if dtype == "float64" else "float32").eps) / 8
        self.last_size = 0
        self.epsilon = float(ml_dtypes.finfo(dtype).eps)

    def _signs(self, array: np.ndarray) -> np.ndarray:
        return self.sign * (self.rng.integers(0, 2, array.shape, "int8") * 2 - 1).astype(
            array.dtype
        )

    def blur(self, name: str, layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A gate such as s(x), and ELU's eˣ, are only right to a rounding of 1."""
        y = call(*args, **kwargs)
        if not args or not is_float_tensor(y) or args[0].shape != y.shape:
            return y
        x = np.asarray(args[0]).astype(np.asarray(y).dtype)
        reach = (x < 0) if name in ("elu", "selu", "celu") else np.minimum(np.abs(x), 20)
        return y + self.epsilon * self._signs(x) * reach

    def nudge(self, tensor: Any) -> Any:
        array = np.asarray(tensor) if is_float_tensor(tensor) else None
        if array is None or np.array_equal(array, np.round(array)):  # Ids and masks are exact.
            return tensor
        terms = self.last_size / array.size  # What shrinks without weights may be an average.
        return tensor * (1 + (self.per_layer + self.per_term * terms) * self._signs(array))

    def around(self, layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = call(*tree.map_structure(self.nudge, args), **kwargs)
        seen = outputs if layer.weights else (args, outputs)
        self.last_size = max(map(np.size, filter(is_float_tensor, tree.flatten(seen))), default=0)
        return outputs


def overflowing_rows(source: Source, case: Case, dtype: str) -> np.ndarray:
    """The examples for which some layer's output, in Keras, is NaN or too large for `dtype`."""
    rows = np.zeros(case.rows, bool)
    largest = float(ml_dtypes.finfo(dtype).max)

    def around(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        for array in map(np.asarray, filter(is_float_tensor, tree.flatten(outputs))):
            if array.shape[:1] == rows.shape:
                fits = np.abs(array.astype(float)) <= largest
                rows[~fits.reshape(len(rows), -1).all(axis=1)] = True
        return outputs

    with intercept(source.layers.values(), around):
        source.run(case.inputs)
    return rows
