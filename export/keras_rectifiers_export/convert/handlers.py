"""Conversions for the TensorFlow ops that tf2onnx lacks or gets wrong."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

Handler = Callable[[Any, Any, str, list[Any]], None]
HANDLERS: dict[str, tuple[Handler, list[Any]]] = {}


class _Ops:
    """`op.Add(x, 1.0)` adds an elementwise node that has the shape of the node it replaces."""

    def __init__(self, graph: Any, node: Any) -> None:
        self.graph, self.name = graph, node.name
        self.dtype = graph.get_dtype(node.output[0])
        self.shape = graph.get_shape(node.output[0])
        self.count = 0

    def _fresh_name(self) -> str:
        self.count += 1
        return f"{self.name}/step_{self.count}"

    def _input(self, value: str | float) -> str:
        if isinstance(value, str):
            return value
        array = np.array(value, helper.tensor_dtype_to_np_dtype(self.dtype))
        return self.graph.make_const(self._fresh_name(), array).output[0]

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        def add(*inputs: str | float) -> str:
            dtype = TensorProto.BOOL if op_type in ("Less", "Equal") else self.dtype
            names = [self._input(value) for value in inputs]
            return self.graph.make_node(
                op_type, names, name=self._fresh_name(), dtypes=[dtype], shapes=[self.shape]
            ).output[0]

        return add


def _formula(tf_op: str, *, float64_only: bool = False) -> Callable[..., Any]:
    """Register `formula(op, x, node)` as the conversion of a unary op."""

    def register(formula: Callable[[_Ops, str, Any], str]) -> Any:
        def handler(graph: Any, node: Any, name: str, args: list[Any]) -> None:
            op = _Ops(graph, node)
            if op.dtype == TensorProto.DOUBLE or not float64_only:
                _become(graph, node, formula(op, node.input[0], node))

        HANDLERS[tf_op] = (handler, [])
        return formula

    return register


def _become(graph: Any, node: Any, result: str) -> None:
    node.type = "Identity"
    graph.replace_inputs(node, [result])


@_formula("Expm1")
def _expm1(op: _Ops, x: str, node: Any = None) -> str:
    # tanh(x/2)·(eˣ + 1) has no cancellation near 0.
    return op.Mul(op.Tanh(op.Mul(x, 0.5)), op.Add(op.Exp(x), 1.0))


@_formula("Log1p")
def _log1p(op: _Ops, x: str, node: Any = None) -> str:
    # With u = 1 + x as rounded, log(u)·x/(u − 1) cancels the rounding.
    u = op.Add(x, 1.0)
    log = op.Log(u)
    corrected = op.Where(op.Less(x, 1.0), op.Mul(log, op.Div(x, op.Sub(u, 1.0))), log)
    return op.Where(op.Equal(u, 1.0), x, corrected)


@_formula("Erfc")
def _erfc(op: _Ops, x: str, node: Any) -> str:
    if op.dtype == TensorProto.DOUBLE:
        return op.Sub(1.0, op.Erf(x))  # The fit below has only float32's precision.
    # 1 − erf(x) is 0 from x = 4 on. This keeps the relative accuracy down to the underflow.
    t = op.Div(2.0, op.Add(op.Abs(x), 2.0))
    centred = op.Sub(t, 0.5)
    polynomial: str | float
    polynomial, *lower = _erfc_coefficients()
    for coefficient in lower:
        polynomial = op.Add(op.Mul(centred, polynomial), coefficient)
    tail = op.Mul(op.Mul(t, polynomial), op.Exp(op.Neg(op.Mul(x, x))))
    return op.Where(op.Less(x, 0.0), op.Sub(2.0, tail), tail)


@functools.cache
def _erfc_coefficients() -> list[float]:
    """erfc(x)·exp(x²)/t, with t = 2/(2 + x), as a polynomial in t − ½, highest power first."""
    t = 0.575 + 0.425 * np.cos(np.linspace(0, np.pi, 64))
    scaled = np.array([math.erfc(x) * math.exp(x * x) for x in 2 / t - 2]) / t
    return np.polyfit(t - 0.5, scaled, 10, w=1 / scaled).tolist()


# onnxruntime has no float64 kernel for the next four.


@_formula("Elu", float64_only=True)
def _elu(op: _Ops, x: str, node: Any) -> str:
    return op.Add(op.Max(x, 0.0), _expm1(op, op.Min(x, 0.0)))


@_formula("Selu", float64_only=True)
def _selu(op: _Ops, x: str, node: Any) -> str:
    left = op.Mul(_expm1(op, op.Min(x, 0.0)), 1.6732632423543772)
    return op.Mul(op.Add(op.Max(x, 0.0), left), 1.0507009873554805)


@_formula("Softplus", float64_only=True)
def _softplus(op: _Ops, x: str, node: Any) -> str:
    return op.Add(op.Max(x, 0.0), _log1p(op, op.Exp(op.Neg(op.Abs(x)))))


@_formula("LeakyRelu", float64_only=True)
def _leaky_relu(op: _Ops, x: str, node: Any) -> str:
    return op.Add(op.Max(x, 0.0), op.Mul(op.Min(x, 0.0), node.get_attr_value("alpha", 0.2)))


def _select(graph: Any, node: Any, name: str, args: list[Any]) -> None:
    """A true selection. tf2onnx's mask·a + (1 − mask)·b lets an unused infinity become NaN."""
    condition, then, otherwise = node.input
    rank = graph.get_rank(node.output[0])
    if node.type == "Select" and graph.get_rank(condition) == 1 and rank > 1:
        # The older op lines a vector up with the first axis, not the last.
        axes = graph.make_const(f"{name}/axes", np.arange(1, rank, dtype="int64")).output[0]
        condition = graph.make_node("Unsqueeze", [condition, axes]).output[0]
    op = _Ops(graph, node)
    if op.dtype == TensorProto.BOOL:  # onnxruntime has no Where for booleans.
        negated = graph.make_node("Not", [condition]).output[0]
        sides = [graph.make_node("And", x) for x in ([condition, then], [negated, otherwise])]
        _become(graph, node, op.Or(*(side.output[0] for side in sides)))
    else:
        _become(graph, node, op.Where(condition, then, otherwise))


HANDLERS["Select"] = HANDLERS["SelectV2"] = (_select, [])


def set_missing_groups(graph: Any) -> None:
    """tf2onnx works out the groups of a 2-D convolution, and forgets those of a 3-D one."""
    for node in graph.get_nodes():
        if node.type == "Conv" and graph.get_rank(node.input[1]) == 5:
            channels, per_group = (graph.get_shape(name)[1] for name in node.input[:2])
            node.set_attr("group", channels // per_group)
