"""Changing the floating-point type that a graph computes in."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from ..graph import edit, marks
from ..graph.annotations import node_info
from ..graph.builder import Builder
from ..graph.passes import Run
from ..graph.values import (
    ELEMENTWISE,
    RESHAPES,
    bodies,
    constant,
    live_nodes,
    made_by,
    operands,
    scalar,
    variables,
)
from .activations.regions import COMPARISONS

_DOUBLE, _FLOAT, _HALF = ir.DataType.DOUBLE, ir.DataType.FLOAT, ir.DataType.FLOAT16

_WITH_WEIGHTS = {"Conv", "ConvTranspose", "GRU", "Gather", "LSTM", "MatMul", "RNN"}
# Given float16, these can't overflow on the way to a result that fits, and make no decision.
_TAME = set(
    "Add Clip Concat Elu Gather GatherND Gelu HardSigmoid HardSwish LeakyRelu Max MaxPool "
    "Min Mul Neg PRelu Pad Relu Selu Sigmoid Slice Split Sub Tanh Transpose".split()
) | set(RESHAPES)
_LARGEST_MODEST = 256  # The root of float16's largest number.
_JUMPS = {*COMPARISONS, "Ceil", "Floor", "Mod", "NonMaxSuppression", "Round", "Sign"}
_RANKINGS = ("ArgMax", "ArgMin", "TopK")


def narrow_to_float32(model: ir.Model, run: Run) -> Counter[str]:
    """If a dtype is asked for, every float64 becomes float32, the inputs and outputs too."""
    done: Counter[str] = Counter()
    if run.dtype is None:
        return done
    for value in (value for graph in model.graphs() for value in graph.inputs):
        if value.dtype == _DOUBLE:
            value.dtype = _FLOAT
    for node in live_nodes(model):
        if node_info(node).needs_float64:
            continue
        for index, x in enumerate(node.inputs):
            if x is not None and x.dtype == _DOUBLE and x.const_value is not None:
                node.replace_input_with(index, Builder.value(np.asarray(constant(x), "float32")))
        for value in node.outputs:
            if value.dtype == _DOUBLE:
                value.dtype = _FLOAT
                done["values narrowed"] += 1
        if node.op_type == "Cast" and node.attributes.get_int("to") == _DOUBLE:
            node.attributes.add(ir.AttrInt64("to", _FLOAT))
    return done


def to_float16(model: ir.Model, run: Run) -> Counter[str]:
    """Weights, their products and the tame steps after them in float16, and the rest in float32.

    Squares, sums over an axis, exponentials, norms, masks and whatever comes before the first
    weights keep float32, since they overflow or lose their digits on hardware that doesn't widen.
    So does all that feeds a threshold.
    """
    done: Counter[str] = Counter()
    if run.dtype != "float16":
        return done
    before_a_jump, kept = _feeding_jumps(model), dict[ir.Node, None]()
    half: dict[ir.Value, ir.Value] = {}  # For a float32 value that a float16 one was cast up to.
    for node in live_nodes(model):
        floats = [x for x in operands(node) if x.dtype == _FLOAT]
        arrays = [array for array in map(constant, floats) if array is not None]
        if not floats or bodies(node) or not all(map(_fits_float16, arrays)):
            continue
        has_weights = node.op_type in _WITH_WEIGHTS and any(array.ndim > 1 for array in arrays)
        follows = all(x in half for x in floats if x.const_value is None) and _is_tame(node)
        if not has_weights and not (follows and len(arrays) < len(floats)):
            continue
        if node in before_a_jump:
            kept[before_a_jump[node]] = None
            continue
        done["nodes in float16"] += 1
        op = Builder.before(node)
        inputs = [x if x not in floats else half.get(x) or op.cast(x, _HALF) for x in node.inputs]
        results = op.node(node.op_type, inputs, dict(node.attributes), len(node.outputs))
        widened = {}
        for old, new in zip(node.outputs, results, strict=True):
            new.dtype, new.shape = _HALF, old.shape
            marks.move(old, new)
            widened[old] = op.cast(new, _FLOAT)
            half[widened[old]] = new
        for old, wide in widened.items():  # The first may remove the node that `op` builds before.
            edit.replace(old, wide)
    edit.remove_unused(model)
    layers = dict.fromkeys(repr(node_info(node).layer) for node in kept if node_info(node).layer)
    where = f" in {', '.join(list(layers)[-3:])}" if layers else ""
    if kept:
        run.notes.append(
            f"What feeds a threshold{where} stays in float32, as float16 would tip it."
        )
    return done


def _feeding_jumps(model: ir.Model) -> dict[ir.Node, ir.Node]:
    """For each node whose rounding could tip a decision, the last node that makes one.

    A ranking that only gives labels is no such decision: those change at near ties alone.
    """
    found: dict[ir.Node, ir.Node] = {}
    reaches_floats: set[ir.Node] = set()
    only_ranked: set[ir.Node] = set()  # Keras's argmax first compares with 0, to order −0.
    nodes = list(model.graph.all_nodes())
    owners = {body: node for node in nodes for body in bodies(node)}
    for node in reversed(nodes):
        results = list(node.outputs[node.op_type == "TopK" :])
        if node.graph in owners and any(y.is_graph_output() for y in results):
            results += owners[node.graph].outputs  # It leaves a branch or a loop.
        later = [reader for y in results for reader in y.consumers()]
        if any(_gives_floats(reader) or reader in reaches_floats for reader in later):
            reaches_floats.add(node)
        is_ranking = node.op_type in _RANKINGS and node in reaches_floats
        is_local = node.op_type in ELEMENTWISE and not node.outputs[0].is_graph_output()
        if node.op_type in _RANKINGS or (is_local and only_ranked.issuperset(later)):
            only_ranked.update([] if is_ranking else [node])
        if not is_ranking and (node in only_ranked or not _is_jump(node)):
            continue
        stack = [node]
        while stack:
            top = stack.pop()
            inner = [step for body in bodies(top) for step in body]
            for source in (*inner, *(x.producer() for x in operands(top))):
                if source is not None and source not in found:
                    found[source] = node
                    stack += [source] if source.op_type not in ("Shape", "Size") else []
    return found


def _gives_floats(node: ir.Node) -> bool:
    return any(y.dtype == _FLOAT for y in node.outputs)


def _is_jump(node: ir.Node) -> bool:
    if not any(x.dtype == _FLOAT for x in variables(node)):
        return False
    if node.op_type == "Cast":
        return not _gives_floats(node)
    if node.op_type == "ThresholdedRelu":
        return bool(node.attributes.get_float("alpha", 1.0))
    # A test against the end of the range is a guard against NaN or infinity.
    is_guard = any(abs(scalar(x) or 0) > 1e38 for x in operands(node))
    return node.op_type in _JUMPS and not is_guard


def _fits_float16(array: np.ndarray) -> bool:
    largest, limits = np.abs(array).max(initial=0), np.finfo("float16")
    # Below that, most of a tensor would be subnormal, and lose its digits.
    return largest == 0 or 16 * limits.smallest_normal <= largest <= limits.max


def is_modest_in_float16(constant_operand: np.ndarray) -> bool:
    """Whether a usual activation still fits, once it is scaled or shifted by this."""
    return bool(np.abs(constant_operand).max(initial=0) <= _LARGEST_MODEST)


def _is_tame(node: ir.Node) -> bool:
    if node.op_type in ("Add", "Mul", "Sub"):
        arrays = [array for array in map(constant, operands(node)) if array is not None]
        if not all(map(is_modest_in_float16, arrays)):
            return False
    if node.op_type == "Mul" and len(variables(node)) == 2:  # A gate, and not a square.
        casts = [made_by(x, "Cast") for x in variables(node)]
        return any(
            cast and made_by(cast.inputs[0], "Sigmoid", "HardSigmoid", "Tanh") for cast in casts
        )
    return node.op_type in _TAME and not node_info(node).magnified
