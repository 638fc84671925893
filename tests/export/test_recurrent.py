"""Recurrent layers as one op, with every mask of five steps."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers

import keras_rectifiers as kr
from exporting import around, assert_agrees, chain, convert, normal, ops_in, trained
from keras_rectifiers_export import to_onnx, to_saved_model

MASKS = np.array(list(itertools.product((False, True), repeat=5)))
X = normal(len(MASKS), 5, 3)
KINDS = {
    "LSTM": layers.LSTM,
    "GRU": layers.GRU,
    "GRU, reset before": lambda *args, **kwargs: layers.GRU(*args, reset_after=False, **kwargs),
    "RNN": layers.SimpleRNN,
}


def exported(step, path, *inputs, write=to_onnx):
    model = trained(around(step, *inputs, free=[1]))
    report = write(model, path)
    assert_agrees(path, model, *inputs)
    return report, ops_in(path)


@pytest.mark.sweep
@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_one_direction(kind, backwards, with_state, path):
    def step(x, mask):
        state = (
            [layers.Dense(4)(x[:, 0]) for _ in range(1 + (kind == "LSTM"))] if with_state else None
        )
        outputs = []
        for sequences, zeros in itertools.product((False, True), repeat=2):
            rnn = KINDS[kind](
                4,
                return_sequences=sequences,
                return_state=True,
                go_backwards=backwards,
                use_bias=zeros,
            )
            rnn.zero_output_for_mask = zeros
            outputs += rnn(x, mask=mask, initial_state=state)
        return outputs

    # Every mask is compared here, so the export's own check runs once for each kind.
    _, ops = exported(step, path, X, MASKS, write=to_onnx if backwards and with_state else convert)
    assert (ops[kind.partition(",")[0]], ops["Loop"]) == (4, 0)


@pytest.mark.sweep
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("kind", "merge", "sequences"),
    [
        ("LSTM", "concat", False),
        ("LSTM", None, True),
        ("GRU", "sum", True),
        ("GRU", "ave", False),
        ("RNN", "mul", True),
    ],
)
def test_both_directions(kind, merge, sequences, masked, path):
    def step(x, mask):
        state = [layers.Dense(4)(x[:, 0]) for _ in range(2 + 2 * (kind == "LSTM"))]
        both = layers.Bidirectional(
            KINDS[kind](4, return_sequences=sequences, return_state=True), merge
        )
        return [*both(x, mask=mask if masked else None, initial_state=state), mask]

    _, ops = exported(step, path, X, MASKS, write=to_onnx if masked and sequences else convert)
    assert (ops[kind], ops["Loop"]) == (1, 0)


def test_directions_that_differ(path):
    both = layers.Bidirectional(
        layers.GRU(2, return_sequences=True),
        backward_layer=layers.LSTM(2, return_sequences=True, go_backwards=True),
    )
    _, ops = exported(lambda x, mask: both(x, mask=mask), path, X, MASKS)
    assert (ops["GRU"], ops["LSTM"], ops["Loop"]) == (1, 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_the_activations_that_the_ops_offer(kind, path):
    def step(x):
        names = ["relu", "linear", "softsign", "elu", "leaky_relu", "hard_sigmoid", "sigmoid"]
        gate = {} if kind == "RNN" else {"recurrent_activation": "hard_sigmoid"}
        rnns = [
            KINDS[kind](2, activation, **gate) for activation in (*names, kr.RReLU(), kr.ELU(0.5))
        ]
        return [rnn(x) for rnn in (*rnns, layers.Bidirectional(KINDS[kind](2, "elu", **gate)))]

    report, ops = exported(step, path, X, write=convert)
    assert (ops[kind], ops["Loop"], report.notes) == (10, 0, [])


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_nan_goes_through_a_real_step_and_not_a_masked_one(kind, path):
    x = X.copy()
    x[:, 2, 0] = np.nan
    exported(lambda x, mask: KINDS[kind](2)(x, mask=mask), path, x, MASKS)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: layers.GRU(2, "gelu", name="odd"), "don't offer the activation gelu"),
        (
            lambda: layers.RNN([layers.GRUCell(2), layers.LSTMCell(2)], name="odd"),
            "StackedRNNCells",
        ),
    ],
)
def test_what_stays_a_loop_says_so(make, reason, path):
    report, ops = exported(lambda x, mask: make()(x, mask=mask), path, X, MASKS)
    assert ops["Loop"] == 1 and "'odd' stays a Loop" in str(report) and reason in str(report)


def test_a_subclass_is_traced(path):
    class Doubled(layers.GRU):
        def call(self, sequences, initial_state=None, mask=None, training=False):
            return 2 * super().call(sequences, initial_state, mask, training)

    assert exported(Doubled(2), path, X)[1]["GRU"] == 0


@pytest.mark.sweep
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dense(2),
        lambda: keras.Sequential([layers.Reshape((3, 1)), layers.GRU(2)]),
        lambda: layers.Lambda(lambda x: x - keras.ops.mean(x, 0)),
    ],
    ids=["dense", "model", "across the batch"],
)
def test_time_distributed_at_any_length(make, path):
    model = trained(chain((None, 3), layers.TimeDistributed(make())))
    to_onnx(model, path)
    for x in (normal(2, 9, 3), normal(6, 1, 3)):
        assert_agrees(path, model, x)
    assert to_saved_model(model, path.with_name("saved")).passed
