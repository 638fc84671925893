"""TensorFlow's traced functions, which go on running the graph that they first made."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

_NAMES_BY_OP = {"LeakyRelu": "leaky_relu"} | {
    op: op.lower()
    for op in ("Elu", "Relu", "Relu6", "Selu", "Sigmoid", "Softmax", "Softplus", "Tanh")
}


def is_traced(item: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and tf.types.experimental.Callable in type(item).__mro__


def graphs_of(function: Any) -> list[Any]:
    """The graphs of a traced function that has no Python behind it, such as a loaded one."""
    return [function] if hasattr(function, "graph") else getattr(function, "concrete_functions", [])


def has_source(item: Any) -> bool:
    return is_traced(item) and not graphs_of(item)


def activations_in(function: Any) -> set[str]:
    """The activations that are single ops in `graphs_of(function)`."""
    graphs = [concrete.graph.as_graph_def() for concrete in graphs_of(function)]
    bodies = [body for g in graphs for body in (g.node, *(f.node_def for f in g.library.function))]
    return {_NAMES_BY_OP[node.op] for body in bodies for node in body if node.op in _NAMES_BY_OP}


def like(function: Any, source: Callable[..., Any]) -> Any:
    """`source`, to be traced afresh with the settings of `function`."""
    settings = {name: getattr(function, f"_{name}") for name in ("jit_compile", "autograph")}
    tf = sys.modules["tensorflow"]
    return tf.function(source, input_signature=function.input_signature, **settings)


def plain_methods(item: Any) -> dict[str, Any]:
    """The methods of `item` that its class traces, as plain Python."""
    classes = [cls for cls in type(item).__mro__ if not cls.__module__.startswith("keras.")]
    names = {name for cls in classes for name, value in vars(cls).items() if has_source(value)}
    found = {name: inspect.getattr_static(type(item), name) for name in names}
    return {name: f.python_function.__get__(item) for name, f in found.items() if has_source(f)}
