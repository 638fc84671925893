"""Squeeze-and-excite gates written with Dense, as 1×1 convolutions that stay blocked."""

import dataclasses
from collections import Counter

import onnx_ir as ir

from ..graph import edit, marks
from ..graph.builder import Builder
from ..graph.passes import Run
from ..graph.values import (
    ELEMENTWISE,
    RESHAPES,
    constant,
    dims,
    live_nodes,
    made_by,
    operands,
    rank,
    variables,
)

_MOST_STEPS = 24


def keep_gates_blocked(model: ir.Model, run: Run) -> Counter[str]:
    done: Counter[str] = Counter()
    for node in live_nodes(model, "Mul") if run.cpu else ():
        for gate in variables(node):
            is_gate = rank(gate) == 4 and dims(gate)[2:] == (1, 1) and made_by(gate, *RESHAPES)
            if is_gate and (steps := _steps_since_pooling(gate)):
                edit.replace(gate, _on_images(Builder.before(gate.producer()), steps, gate))
                done["gates kept in the blocked layout"] += 1
    return done


def _steps_since_pooling(gate: ir.Value) -> list[ir.Node] | None:
    """In order, if each works on one vector of channels per example and some are products."""
    steps: dict[ir.Node, None] = {}

    def visit(value: ir.Value, depth: int) -> bool:
        node = value.producer()
        if node is None or value.shape is None or depth > _MOST_STEPS:
            return False
        if node in steps or node.op_type == "GlobalAveragePool":
            return node in steps or rank(value) == 4
        sizes = dims(value)
        if sizes[0] != dims(gate)[0] or sum(n != 1 for n in sizes[1:]) > 1:
            return False
        sources = operands(node)[:1] if node.op_type in RESHAPES else variables(node)
        arrays = [a for a in map(constant, node.inputs) if a is not None]
        fits = node.op_type in RESHAPES
        fits |= node.op_type == "MatMul" and len(sources) == 1 and rank(node.inputs[1]) == 2
        fits |= node.op_type in ELEMENTWISE and all(
            a.size == max(a.shape[-1:], default=1) for a in arrays
        )
        if fits and all(visit(source, depth + 1) for source in sources):
            steps[node] = None
        return node in steps

    return list(steps) if visit(gate, 0) and any(s.op_type == "MatMul" for s in steps) else None


def _on_images(op: Builder, steps: list[ir.Node], gate: ir.Value) -> ir.Value:
    images: dict[ir.Value, ir.Value] = {}

    def image(value: ir.Value) -> ir.Value:
        array = constant(value)
        if array is None:
            return images.get(value, value)
        return op.value(array.reshape(-1, 1, 1) if array.size > 1 else array.reshape(()))

    for node in steps:
        x, y = image(operands(node)[0]), node.outputs[0]
        op.remaking(node)
        if node.op_type in RESHAPES:
            images[y] = x
        elif node.op_type == "MatMul":
            images[y] = op.Conv(x, op.Unsqueeze(op.transpose(operands(node)[1], [1, 0]), [2, 3]))
        else:
            inputs = list(map(image, operands(node)))
            images[y] = op.node(node.op_type, inputs, dict(node.attributes))[0]
        marked = [dataclasses.replace(mark, perm=(), reshaped=True) for mark in marks.of(y)]
        marks.forget(y)
        marks.of(images[y]).extend(marked)
    return images[gate]
