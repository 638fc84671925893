"""Rules for the two activations that have a faster form and a parameter per channel."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import pattern

from .graphs import broadcasts_into, constant
from .layout import follows_convolution, takes_a_scale

Pattern = Callable[[Any, Any, Any], Any]

# Each spelling, and the sign that turns its constant into the slope.
_PRELU: list[tuple[Pattern, int]] = [
    (lambda op, x, c: _ours(op, x, c, op.Relu(x)), 1),
    (lambda op, x, c: op.Add(op.Relu(x), op.Mul(c, op.Relu(op.Neg(x)))), -1),  # Keras's
    (lambda op, x, c: op.Sub(op.Relu(x), op.Mul(c, op.Relu(op.Neg(x)))), 1),
    (lambda op, x, c: op.Add(op.Relu(x), op.Mul(c, op.Min(x, _zero()))), 1),
    (lambda op, x, c: op.Add(op.Max(x, _zero()), op.Mul(c, op.Min(x, _zero()))), 1),
    (lambda op, x, c: op.Where(op.Greater(x, _zero()), x, op.Mul(c, x)), 1),
    (lambda op, x, c: op.Where(op.GreaterOrEqual(x, _zero()), x, op.Mul(c, x)), 1),
    (lambda op, x, c: op.Where(op.Less(x, _zero()), op.Mul(c, x), x), 1),
]
_JUMP_RELU: list[Pattern] = [
    lambda op, x, c: op.Where(op.LessOrEqual(x, c), _zero(), x),
    lambda op, x, c: op.Where(op.Greater(x, c), x, _zero()),
    lambda op, x, c: op.Mul(x, op.Cast(op.Greater(x, c))),
]


def _ours(op: Any, x: Any, c: Any, positive: Any) -> Any:
    return op.Add(positive, op.Mul(c, op.Sub(x, positive)))


def _zero() -> Any:
    return pattern.Constant(0.0, rel_tol=0, abs_tol=0)


def rewrite_per_channel(model: ir.Model, cpu: bool) -> Counter[str]:
    done: Counter[str] = Counter()
    rules = [_prelu_rule(spelling, sign, cpu, done) for spelling, sign in _PRELU]
    rules += [_jump_relu_rule(spelling, cpu, done) for spelling in _JUMP_RELU]
    pattern.RewriteRuleSet(rules, commute=True).apply_to_model(model)
    return done


def _parameter(x: ir.Value, c: ir.Value) -> np.ndarray | None:
    """The constant, if it is finite float32 and broadcasts to x without enlarging it."""
    array = constant(c)
    if array is None or array.dtype != np.float32:
        return None
    return array if broadcasts_into(array, x) and np.isfinite(array).all() else None


def _tensor(op: Any, array: Any) -> ir.Value:
    return op.Constant(value=ir.tensor(np.asarray(array, "float32")))


def _prelu_rule(spelling: Pattern, sign: int, cpu: bool, done: Counter[str]) -> pattern.RewriteRule:
    def check(context: Any, x: ir.Value, c: ir.Value) -> bool:
        array = _parameter(x, c)
        return array is not None and array.size > 1

    def rewrite(op: Any, x: ir.Value, c: ir.Value) -> ir.Value:
        done["prelu"] += 1
        slope = sign * np.asarray(constant(c))
        if not cpu:
            return op.PRelu(x, _tensor(op, slope))
        if follows_convolution(x) and np.abs(slope).max() <= 2:
            # Per-channel products stay in the blocked layout. Large slopes would cancel here.
            if takes_a_scale(x) and slope.max() <= 0.9:  # One of the two products then folds.
                z = op.Mul(x, _tensor(op, 1 - slope))
                return op.Add(op.Relu(z), op.Mul(z, _tensor(op, slope / (1 - slope))))
            leak = op.Mul(x, _tensor(op, slope))
            return op.Add(leak, op.Mul(op.Relu(x), _tensor(op, 1 - slope)))
        if slope.max() <= 1:
            return op.Max(x, op.Mul(x, _tensor(op, slope)))
        return op.Sub(op.Relu(x), op.Mul(op.Min(x, _tensor(op, 0)), _tensor(op, -slope)))

    return pattern.RewriteRule(spelling, rewrite, check)


def _jump_relu_rule(spelling: Pattern, cpu: bool, done: Counter[str]) -> pattern.RewriteRule:
    def check(context: Any, x: ir.Value, c: ir.Value) -> bool:
        array = _parameter(x, c)
        # A scalar threshold is simply a ThresholdedRelu.
        return array is not None and array.size > 1 and bool((array > 1e-30).all())

    def rewrite(op: Any, x: ir.Value, c: ir.Value) -> ir.Value:
        done["jump_relu"] += 1
        if cpu and takes_a_scale(x):  # Both factors fold, and x has been rounded there anyway.
            unit = op.Mul(x, _tensor(op, 1 / np.asarray(constant(c))))
            return op.Mul(op.ThresholdedRelu(unit, alpha=1.0), c)
        # Above a positive threshold, x − c is at least x/2²⁵, so the minimum is exactly x.
        return op.Relu(op.Min(x, op.Mul(op.Sub(x, c), _tensor(op, 2.0**26))))

    return pattern.RewriteRule(spelling, rewrite, check)
