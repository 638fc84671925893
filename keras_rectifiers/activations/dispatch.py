"""What happens between the call of an activation function and its formula."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import keras
from keras import ops

from .tensors import ON_TORCH, Formula, Tensor, float_dtype, is_float, register, widened

Function = TypeVar("Function", bound=Formula)

if ON_TORCH:
    from . import on_torch


def activation(
    *, widen: bool, **checks: Callable[[str, Any], Any]
) -> Callable[[Function], Function]:
    """Register a formula with Keras, and hand it a floating-point tensor and clean arguments.

    With `widen`, half types are computed in float32 and rounded once. A formula of one
    step needs none. `checks` has a check for each argument's name.
    """

    def decorate(formula: Function) -> Function:
        parameters = list(inspect.signature(formula).parameters.values())[1:]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        names = [p.name for p in parameters]
        compute = functools.partial(widened, formula) if widen else formula
        run = on_torch.lean(formula.__name__, compute) if ON_TORCH else compute

        @functools.wraps(formula)
        def apply_activation(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            given = dict(zip(names[: len(args)], args, strict=True), **kwargs)
            if keras.backend.is_keras_tensor(x):
                # One node per activation, which `swap_activations` can find again.
                dtype = float_dtype(x, keras.config.floatx())
                return keras.layers.Lambda(apply_activation, arguments=given, dtype=dtype)(x)
            arguments = {
                name: checks[name](name, value) if name in checks else value
                for name, value in (defaults | given).items()
            }
            x = ops.convert_to_tensor(x)
            if not is_float(x):
                x = ops.cast(x, keras.config.floatx())
            return run(x, **arguments)

        vars(apply_activation)["unchecked"] = run  # For a layer, whose arguments are clean.
        return cast(Function, register(apply_activation))

    return decorate
