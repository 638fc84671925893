"""A traced model as plain, immutable data: TensorFlow's ops, each with the layer that made it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
STAND_IN = "keras_rectifiers_"  # Begins the token of a callback that only holds a place.
_SCALAR_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that flows between ops. A weight or another constant has its `value`."""

    dtype: Any
    shape: tuple[int | None, ...] | None
    value: Any = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(n or 1 for n in self.shape or ())


@dataclass(frozen=True, eq=False)
class Op:
    """One op. `after` are the assertions that must hold before it runs."""

    type: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
    layer: str | None
    node: Any = field(repr=False)
    schema: Any = field(repr=False)
    bodies: tuple["Graph", ...] = ()
    after: tuple["Op", ...] = ()

    def reads(self) -> Iterator[Tensor]:
        yield from self.inputs
        for assertion in self.after:
            yield assertion.inputs[0]


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops in running order.

    A loop has a condition and a body, whose `inputs` are the first inputs of its op. A branch has
    no inputs. All of them read the op's other inputs directly.
    """

    inputs: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Tensor, ...]

    def all_ops(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.all_ops()


class Tap(NamedTuple):
    """A place where a file can be compared with the model.

    It is output `number` of the `total` that a layer gives, or with a `kind` such as "Softmax",
    the input of such an op inside the layer. `layer` counts the model's layers.
    """

    layer: int
    kind: str
    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.layer}:{self.kind}:{self.number}/{self.total}"


def needed(ops: Sequence[Op], outputs: Iterable[Tensor]) -> tuple[Op, ...]:
    """The ops that `outputs` are computed from."""
    wanted, kept = set(outputs), []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.outputs):
            kept.append(op)
            wanted.update(op.reads())
    return tuple(reversed(kept))


class Reader:
    """Turns a concrete function into a `Graph`, with its calls to other functions inlined."""

    def __init__(self, function: Any, layer_of: Callable[[str], str | None]) -> None:
        self._tf_graph, self._layer_of = function.graph, layer_of
        definition = function.graph.as_graph_def(add_shapes=True)
        self._library = {f.signature.name: f for f in definition.library.function}
        self.variable_of: dict[Tensor, Any] = {}  # The handle that each weight was read from.
        self.assigned: list[tuple[Any, str | None]] = []
        self.tensors = {inner.name: _constant(outer) for outer, inner in function.graph.captures}
        given = [x for x in function.inputs if x.name not in self.tensors]
        self.tensors |= {x.name: Tensor(x.dtype, tuple(x.shape)) for x in given}
        ops: list[Op] = []
        nodes = [node for node in definition.node if f"{node.name}:0" not in self.tensors]
        self._read(nodes, self.tensors, None, ops)
        outputs = tuple(self.tensors[y.name] for y in function.outputs)
        self.graph = Graph(
            tuple(self.tensors[x.name] for x in given), needed(ops, outputs), outputs
        )

    def _read(
        self, nodes: Iterable[Any], tensors: dict[str, Tensor], outer: str | None, ops: list[Op]
    ) -> None:
        assertions: dict[str, Op] = {}
        for node in _in_order(nodes):
            schema = self._tf_graph.op_def_for_type(node.op)
            attrs = _attributes(node, schema)
            layer = self._layer_of(node.name) or outer
            names = [name for name in node.input if name[0] != "^"]
            controls = node.input[len(names) :]
            inputs = [tensors.get(name) or tensors[f"{name}:0"] for name in names]
            slots = list(slots_of(schema.output_arg, attrs))
            shapes = [tf.TensorShape(s) for s in node.attr["_output_shapes"].list.shape]
            shapes = shapes or [tf.TensorShape(None)] * len(slots)
            outputs = [
                Tensor(dtype, None if shape.rank is None else tuple(shape))
                for (_, _, dtype), shape in zip(slots, shapes, strict=True)
            ]
            if node.op == "Const":
                outputs = [_constant(attrs["value"])]
            elif node.op == "ReadVariableOp" and inputs[0].value is not None:
                outputs = [self._weight(inputs[0].value, attrs["dtype"])]
            elif node.op in ("Identity", "IdentityN") and all(x.value is not None for x in inputs):
                outputs = inputs
            elif node.op in _CALLS:
                outputs = self._call(attrs["f"], inputs, layer, ops)
            elif node.op in LOOPS:
                outputs = self._loop(node, attrs, inputs, outputs, layer, ops)
            else:
                if node.op == "ResourceGather" and inputs[0].value is not None:
                    self.variable_of[inputs[0]] = inputs[0].value
                if node.op.startswith(("Assign", "ResourceScatter")):
                    self.assigned.append((inputs[0].value, layer))
                after = tuple(assertions[n[1:]] for n in controls if n[1:] in assertions)
                bodies = self._branches(attrs, inputs[1:], layer) if node.op in BRANCHES else ()
                op = Op(
                    node.op,
                    tuple(inputs),
                    tuple(outputs),
                    attrs,
                    layer,
                    node,
                    schema,
                    bodies,
                    after,
                )
                ops.append(op)
                if node.op == "Assert" or node.name.endswith("/AssertGuard"):
                    assertions[node.name] = op
                elif node.op == "Identity" and names[0].split(":")[0] in assertions:
                    assertions[node.name] = assertions[names[0].split(":")[0]]
            # A graph numbers an op's outputs, and a function names them.
            for index, ((slot, number, _), tensor) in enumerate(zip(slots, outputs, strict=True)):
                tensors[f"{node.name}:{index}"] = tensors[f"{node.name}:{slot}:{number}"] = tensor

    def _weight(self, handle: Any, dtype: Any) -> Tensor:
        # This shares the variable's memory, and TensorFlow copies it before any later update.
        with tf.init_scope():
            tensor = _constant(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
        self.variable_of[tensor] = handle
        return tensor

    def _call(
        self, name: str, arguments: Sequence[Tensor], layer: str | None, ops: list[Op]
    ) -> list[Tensor]:
        function = self._library[name]
        names = (argument.name for argument in function.signature.input_arg)
        tensors = dict(zip(names, arguments, strict=True))
        self._read(function.node_def, tensors, layer, ops)
        return [tensors[function.ret[result.name]] for result in function.signature.output_arg]

    def _branches(
        self, attrs: Mapping[str, Any], arguments: Sequence[Tensor], layer: str | None
    ) -> tuple[Graph, ...]:
        graphs = []
        for name in attrs.get("branches") or (attrs["then_branch"], attrs["else_branch"]):
            ops: list[Op] = []
            outputs = self._call(name, arguments, layer, ops)
            graphs.append(Graph((), needed(ops, outputs), tuple(outputs)))
        return tuple(graphs)

    def _loop(
        self,
        node: Any,
        attrs: Mapping[str, Any],
        inputs: list[Tensor],
        outputs: list[Tensor],
        layer: str | None,
        ops: list[Op],
    ) -> list[Tensor]:
        """TensorFlow carries weights round a loop as state, which hides that they are constant."""
        changing = _changing(self._library[attrs["body"]])
        state = {i: Tensor(outputs[i].dtype, outputs[i].shape) for i in changing}
        arguments = [state.get(index, tensor) for index, tensor in enumerate(inputs)]
        bodies = []
        for name, kept in ((attrs["cond"], [0]), (attrs["body"], changing)):
            inner: list[Op] = []
            results = self._call(name, arguments, layer, inner)
            results = [results[index] for index in kept]
            bodies.append(Graph(tuple(state.values()), needed(inner, results), tuple(results)))
        fixed = [tensor for index, tensor in enumerate(inputs) if index not in state]
        first, last = ([tensors[index] for index in changing] for tensors in (inputs, outputs))
        ops.append(Op(node.op, (*first, *fixed), tuple(last), {}, layer, node, None, tuple(bodies)))
        return [outputs[index] if index in state else x for index, x in enumerate(inputs)]


def _constant(value: Any) -> Tensor:
    with tf.init_scope():
        value = tf.convert_to_tensor(value)
    return Tensor(value.dtype, tuple(value.shape), value)


def _changing(body: Any) -> list[int]:
    """The positions of the loop variables that the body doesn't hand back as they came."""
    copies = {n.name: n.input[0] for n in body.node_def if n.op == "Identity"}
    changing = []
    pairs = zip(body.signature.input_arg, body.signature.output_arg, strict=True)
    for index, (argument, result) in enumerate(pairs):
        name = body.ret[result.name]
        while name.split(":")[0] in copies:
            name = copies[name.split(":")[0]]
        if name != argument.name:
            changing.append(index)
    return changing


def _in_order(nodes: Iterable[Any]) -> Iterator[Any]:
    """Each node after those that it reads. A loaded function lists them in any order."""
    waiting = {node.name: node for node in nodes}
    stack = [(name, False) for name in reversed(waiting)]
    opened: dict[str, Any] = {}
    while stack:
        name, ready = stack.pop()
        if ready:
            yield opened.pop(name)
        elif name in waiting:
            opened[name] = node = waiting.pop(name)
            stack += [(name, True), *((n.lstrip("^").split(":")[0], False) for n in node.input)]


def slots_of(arguments: Iterable[Any], attrs: Mapping[str, Any]) -> Iterator[tuple[str, int, Any]]:
    """For each input or output of an op: its argument's name, its place there, and its dtype."""
    for argument in arguments:
        if argument.type_list_attr:
            dtypes = attrs[argument.type_list_attr]
        else:
            dtype = attrs[argument.type_attr] if argument.type_attr else tf.as_dtype(argument.type)
            dtypes = [dtype] * (attrs[argument.number_attr] if argument.number_attr else 1)
        yield from ((argument.name, number, dtype) for number, dtype in enumerate(dtypes))


def _attributes(node: Any, schema: Any) -> dict[str, Any]:
    attrs = {}
    for attribute in schema.attr:
        value = node.attr.get(attribute.name, attribute.default_value)
        kind = attribute.type.removeprefix("list(").removesuffix(")")
        name = _SCALAR_FIELDS.get(kind, kind)
        if kind == attribute.type:
            attrs[attribute.name] = _decode(kind, getattr(value, name))
        else:
            attrs[attribute.name] = [_decode(kind, item) for item in getattr(value.list, name)]
    return attrs


def _decode(kind: str, item: Any) -> Any:
    if kind == "string":
        return item.decode(errors="surrogateescape")
    if kind == "func":
        return item.name
    convert = {"type": tf.as_dtype, "shape": tf.TensorShape, "tensor": tf.make_ndarray}.get(kind)
    return convert(item) if convert else item


def foreign_ops(graph: Graph) -> list[Op]:
    """The ops that plain TensorFlow in another process can't run: callbacks and add-ons."""
    return [
        op
        for op in graph.all_ops()
        if ("PyFunc" in op.type and not op.attrs["token"].startswith(STAND_IN))
        or not (hasattr(tf.raw_ops, op.type) or op.type.startswith("Xla"))
    ]
