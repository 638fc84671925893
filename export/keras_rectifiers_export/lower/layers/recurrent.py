"""LSTM, GRU, SimpleRNN and Bidirectional as one op, with any mask.

The ops only know of padding at the end. So a stable sort moves each row's real steps to its
front, and the outputs go back to their places afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import onnx_ir as ir
import tensorflow as tf
from keras import layers, ops, tree

import keras_rectifiers as kr
from keras_rectifiers.tools.identify import name_of

from ...aliases import Layer, TfTensor
from ...capture.sources.base import package_of, stock_name
from ...capture.trace import Declined
from ...graph.annotations import RestoredNan, value_info
from ...graph.builder import Builder
from ...graph.nan import may_hold_nan
from ...graph.values import dims
from .. import quirks
from ..registry import stand_in

Value = ir.Value
Activation = tuple[str, float | None, float | None]  # Its name in ONNX, alpha and beta.

# cell: (op, the order in which ONNX wants Keras's gates)
_CELLS: dict[str | None, tuple[str, list[int]]] = {
    "LSTMCell": ("LSTM", [0, 3, 1, 2]),
    "GRUCell": ("GRU", [0, 1, 2]),
    "SimpleRNNCell": ("RNN", [0]),
}
ONE_WAY = ("LSTM", "GRU", "SimpleRNN", "RNN")
# The ops offer Softplus too, and onnxruntime's overflows above 88.
_FUNCTIONS: dict[Any, Activation] = {
    keras.activations.tanh: ("Tanh", None, None),
    keras.activations.sigmoid: ("Sigmoid", None, None),
    keras.activations.relu: ("Relu", None, None),
    keras.activations.softsign: ("Softsign", None, None),
    keras.activations.linear: ("Affine", 1.0, 0.0),
    keras.activations.elu: ("Elu", 1.0, None),
    keras.activations.leaky_relu: ("LeakyRelu", 0.2, None),
    keras.activations.hard_sigmoid: ("HardSigmoid", 1 / 6, 0.5),
    kr.functional.relu: ("Relu", None, None),
}


def _activation(function: Any) -> Activation:
    kind = type(function)
    if package_of(function) == "tf_keras":
        name = getattr(function, "__name__", "")
        if name == "hard_sigmoid":  # Keras 3 gave it another slope.
            return "HardSigmoid", 0.2, 0.5
        function = getattr(keras.activations, name, function)
    if kind in (kr.LeakyReLU, layers.LeakyReLU):
        return "LeakyRelu", float(function.negative_slope), None
    if kind is kr.RReLU:
        return "LeakyRelu", (function.lower + function.upper) / 2, None
    if kind in (kr.ELU, layers.ELU):
        return "Elu", float(function.alpha), None
    if kind is kr.ReLU or (kind is kr.TRec and not function.keep_threshold):
        return "Relu", None, None
    if kind is layers.Activation:
        return _activation(function.activation)
    if function not in _FUNCTIONS:
        name = name_of(function) or getattr(function, "__name__", kind.__name__)
        raise Declined(f"stays a Loop, as ONNX's recurrent ops don't offer the activation {name}")
    return _FUNCTIONS[function]


@dataclass(frozen=True)
class _Way:
    """One direction's settings."""

    op_type: str
    units: int
    activations: tuple[Activation, ...]
    reset_after: bool
    backwards: bool
    sequences: bool
    zero_if_masked: bool

    @property
    def states(self) -> int:
        return 2 if self.op_type == "LSTM" else 1


def _way(layer: Layer, x: TfTensor, training: Any) -> _Way:
    cell = layer.cell
    if stock_name(cell) not in _CELLS:
        raise Declined(f"stays a Loop, as ONNX has no op for {type(cell).__name__}")
    if x.dtype != tf.float32 or cell.compute_dtype != "float32":
        raise Declined("stays a Loop, as onnxruntime's recurrent ops compute in float32 only")
    if training:
        raise Declined("stays a Loop, as it is called with training=True")
    op_type, main = _CELLS[stock_name(cell)][0], _activation(cell.activation)
    gate = () if op_type == "RNN" else (_activation(cell.recurrent_activation),)
    return _Way(
        op_type,
        cell.units,
        (*gate, main, *([main] if op_type == "LSTM" else [])),
        getattr(cell, "reset_after", False),
        layer.go_backwards,
        layer.return_sequences,
        layer.zero_output_for_mask,
    )


def _weights(cells: Sequence[Layer]) -> list[Any]:
    """W, R and B, as the ops take them."""

    def gates_first(cell: Layer, weight: Any) -> Any:
        order = _CELLS[stock_name(cell)][1]
        parts = ops.split(ops.cast(weight, "float32"), len(order), axis=-1)
        return ops.transpose(ops.concatenate([parts[index] for index in order], axis=-1))

    def biases(cell: Layer) -> Any:
        zeros = ops.zeros(cell.kernel.shape[1])
        both = ops.unstack(cell.bias) if cell.use_bias and len(cell.bias.shape) == 2 else None
        both = both or (cell.bias if cell.use_bias else zeros, zeros)
        return ops.concatenate([gates_first(cell, bias) for bias in both])

    return [
        ops.stack([gates_first(cell, cell.kernel) for cell in cells]),
        ops.stack([gates_first(cell, cell.recurrent_kernel) for cell in cells]),
        ops.stack([biases(cell) for cell in cells]),
    ]


def _run(
    rnns: Sequence[Layer], ways: Sequence[_Way], x: TfTensor, state: Any, mask: TfTensor
) -> list[list[Any]]:
    """For each direction: its output, in the input's order of time, and then its states."""
    way, mask = ways[0], tree.flatten(mask)[0]
    if mask is not None:
        mask = ops.cast(mask[..., 0] if len(mask.shape) == 3 else mask, "bool")
    held = [variable for rnn in rnns if rnn.stateful for variable in tree.flatten(rnn.states)]
    state = held if state is None and held else state
    state = [] if state is None else [ops.cast(s, "float32") for s in tree.flatten(state)]
    batch, length = x.shape[:2]
    last = tf.TensorSpec((batch, way.units))
    output = tf.TensorSpec((batch, length, way.units)) if way.sequences else last

    def emit(op: Builder, x: Value, w: Value, r: Value, b: Value, *rest: Value) -> list[Value]:
        keep = None if mask is None else rest[-1]
        return _emit(op, ways, x, (w, r, b), rest[: len(state)], keep)

    inputs = [x, *_weights([rnn.cell for rnn in rnns]), *state, *([] if mask is None else [mask])]
    results = stand_in(emit, inputs, *[output, *[last] * way.states] * len(ways))
    by_way = [results[i : i + 1 + way.states] for i in range(0, len(results), 1 + way.states)]
    for variable, last in zip(held, (y for _, *states in by_way for y in states), strict=False):
        variable.assign(ops.cast(last, variable.dtype))
    return by_way


def _settings(ways: Sequence[_Way]) -> dict[str, Any]:
    way, used = ways[0], [activation for way in ways for activation in way.activations]
    direction = "bidirectional" if len(ways) == 2 else "reverse" if way.backwards else "forward"
    settings: dict[str, Any] = {"hidden_size": way.units, "direction": direction}
    if way.op_type == "GRU":
        settings["linear_before_reset"] = int(way.reset_after)
    settings["activations"] = [name for name, _, _ in used]
    for index, key in ((1, "activation_alpha"), (2, "activation_beta")):
        # onnxruntime's RNN reads a number for every activation, and the others only where needed.
        numbers = [a[index] for a in used if a[index] is not None or way.op_type == "RNN"]
        if any(a[1] is not None for a in used) and numbers:
            settings[key] = [number or 0.0 for number in numbers]
    return settings


def _pick(op: Builder, x: Value, places: Value) -> Value:
    """x[row, places[row, step]] for each row and step."""
    return op.GatherND(x, op.Unsqueeze(places, [2]), batch_dims=1)


def _direction(op: Builder, x: Value, index: int, axis: int) -> Value:
    return op.Squeeze(x, [axis]) if dims(x)[axis] == 1 else op.Gather(x, index, axis=axis)


def _emit(
    op: Builder,
    ways: Sequence[_Way],
    x: Value,
    weights: Sequence[Value],
    state: Sequence[Value],
    mask: Value | None,
) -> list[Value]:
    way, lengths, given = ways[0], None, x
    if mask is None and (restored := value_info(x).restored_nan):
        x = restored.output  # In a stack, NaN is added back once at the end.
    if mask is not None:
        real = op.cast(mask, "int32")
        _, order = quirks.top_k(op, real, op.Shape(mask, start=1), 1)
        x, lengths = _pick(op, x, order), op.reduce("Sum", real, [1])
    first = [
        op.Concat(*(op.Unsqueeze(s, [0]) for s in state[index :: way.states]), axis=0)
        for index in range(way.states if state else 0)
    ]
    fragile = lengths is not None and way.op_type in quirks.NEEDS_A_STEP
    inputs = [op.transpose(x, [1, 0, 2]), *weights, op.Max(lengths, 1) if fragile else lengths]
    inputs += first
    steps, *finals = quirks.recurrent_op(op, way.op_type, inputs, _settings(ways), 1 + way.states)
    if fragile:
        some = op.Unsqueeze(op.Greater(lengths, 0), [1])
        steps, *finals = (op.Where(some, y, 0) for y in (steps, *finals))
    results = []
    for index, way in enumerate(ways):
        states = [_direction(op, final, index, 0) for final in finals]
        output = (
            op.transpose(_direction(op, steps, index, 1), [1, 0, 2]) if way.sequences else states[0]
        )
        if mask is not None and lengths is not None:
            output = _masked(op, way, output, mask, lengths)
            if state:
                empty = op.Unsqueeze(op.Equal(lengths, 0), [1])
                own = state[index * way.states :]
                states = [op.Where(empty, s, y) for s, y in zip(own, states, strict=False)]
        if (way.op_type != "RNN" or x is not given) and any(map(may_hold_nan, (given, *state))):
            own = state[index * way.states : (index + 1) * way.states]
            output, states = _with_nan(op, way, given, own, mask, output, states)
        results += [output, *states]
    return results


def _with_nan(
    op: Builder,
    way: _Way,
    x: Value,
    first: Sequence[Value],
    mask: Value | None,
    output: Value,
    states: list[Value],
) -> tuple[Value, list[Value]]:
    """onnxruntime's LSTM and GRU clip NaN to a number. This adds it back, and 0 where none came."""

    def found(value: Value, *axes: int) -> Value:
        return op.reduce("Sum", quirks.nan_or_zero(op, value), axes, keep=True)

    if mask is not None:
        steps = op.Where(op.Unsqueeze(mask, [2]), found(x, 2), 0)
    elif restored := value_info(x).restored_nan:
        steps = restored.so_far if way.sequences else restored.steps
    else:
        steps = found(x, 2)
    for state in first:
        steps = op.Add(steps, op.Unsqueeze(found(state, 1), [1]))
    total = op.reduce("Sum", steps, [1])
    so_far = op.CumSum(steps, 1, reverse=int(way.backwards)) if way.sequences else total
    if mask is not None and way.zero_if_masked:
        shown = op.Unsqueeze(mask, [2]) if way.sequences else _last_step(op, way, mask)
        so_far = op.Where(shown, so_far, 0)
    result = op.Add(output, so_far)
    if way.sequences and mask is None:
        value_info(result).restored_nan = RestoredNan(output, so_far, steps)
    return result, [op.Add(state, total) for state in states]


def _last_step(op: Builder, way: _Way, mask: Value) -> Value:
    return op.Gather(mask, [0 if way.backwards else -1], axis=1)


def _masked(op: Builder, way: _Way, output: Value, mask: Value, lengths: Value) -> Value:
    """At a masked step Keras repeats the output before it, or gives zeros."""
    if not way.sequences:
        return op.Where(_last_step(op, way, mask), output, 0) if way.zero_if_masked else output
    real = op.cast(mask, "int64")
    if way.backwards:
        places = op.CumSum(real, 1, exclusive=1)
        known = op.Less(places, op.Unsqueeze(op.cast(lengths, "int64"), [1]))
    else:
        places = op.Sub(op.CumSum(real, 1), 1)
        known = op.GreaterOrEqual(places, 0)
    # A row with a masked step ends in padding, where the op has written zeros.
    return _pick(op, output, op.Where(mask if way.zero_if_masked else known, places, -1))


def one_way(
    layer: Layer,
    sequences: TfTensor,
    initial_state: TfTensor = None,
    mask: TfTensor = None,
    training: Any = False,
) -> Any:
    if layer.unroll and stock_name(layer.cell) not in _CELLS:
        return NotImplemented
    way = _way(layer, sequences, training)
    ((output, *states),) = _run([layer], [way], sequences, initial_state, mask)
    output = tf.reverse(output, [1]) if way.backwards and way.sequences else output
    return (output, *states) if layer.return_state else output


def bidirectional(
    layer: Layer,
    sequences: TfTensor,
    initial_state: TfTensor = None,
    mask: TfTensor = None,
    training: Any = None,
) -> Any:
    rnns = (layer.forward_layer, layer.backward_layer)
    try:
        ways = [_way(rnn, sequences, training) for rnn in rnns if stock_name(rnn) in ONE_WAY]
    except Declined:
        return NotImplemented  # Each direction then says so for itself.
    alike = {(way.op_type, way.units, way.reset_after) for way in ways}
    if [way.backwards for way in ways] != [False, True] or len(alike) > 1:
        return NotImplemented
    if rnns[0].stateful != rnns[1].stateful:
        return NotImplemented
    (a, *early), (b, *late) = _run(rnns, ways, sequences, initial_state, mask)
    merged = {
        "concat": lambda: (ops.concatenate([a, b], axis=-1),),
        "sum": lambda: (a + b,),
        "ave": lambda: ((a + b) / 2,),
        "mul": lambda: (a * b,),
        None: lambda: (a, b),
    }[layer.merge_mode]()
    results = (*merged, *early, *late) if layer.return_state else merged
    return results[0] if len(results) == 1 else results
