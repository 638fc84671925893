"""Dynamic sizes: their names, and Python code that branches on them."""

import math

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers, ops

from exporting import Step, around, assert_agrees, chain, normal, run, trained
from keras_rectifiers_export import ExportError, UsageError, to_onnx, to_saved_model

BRANCHES = {
    "equal to 1": lambda x: x if x.shape[1] == 1 else ops.cumsum(x, 1) / 2,
    "equal to a large size": lambda x: -x if x.shape[1] == 777 else x,
    "above a limit": lambda x: x[:, :1000] if x.shape[1] and x.shape[1] > 1000 else x,
    "odd": lambda x: x * 2 if (x.shape[1] or 0) % 2 else x,
    "a number from the size": lambda x: x / (x.shape[1] or 1),
    "a whole shape": lambda x: x if x.shape[1:] == (512, 2) else 2 * x,
    "a tuple of sizes": lambda x: x if tuple(x.shape)[1:] == (512, 2) else 2 * x,
    "a key": lambda x: x * {512: 2.0}.get(x.shape[1], 1.0),
    "a member": lambda x: -x if x.shape[1] in (400, 500) else x,
    "text": lambda x: -x if "512" in str(x.shape) else x,
    "a multiple": lambda x: -x if x.shape[1] and x.shape[1] % 97 == 0 else x,
    "a ratio": lambda x: -x if (x.shape[1] or 0) / 100 > 7.5 else x,
    "a plain int": lambda x: -x if int(x.shape[1] or 0) == 640 else x,
    "a root": lambda x: -x if math.sqrt(x.shape[1] or 0) > 30 else x,
    "through NumPy": lambda x: x[:, : np.minimum(x.shape[1], 900)] if x.shape[1] else x,
    "two conditions": lambda x: -x if x.shape[0] == 5 and x.shape[1] == 450 else x,
    "its elements": lambda x: -x if (x.shape.num_elements() or 0) > 5000 else x,
    "keras.ops.shape": lambda x: -x if isinstance(n := ops.shape(x)[1], int) and n > 800 else x,
    "a tf.function": tf.function(lambda x: -x if x.shape[1] == 777 else x),
    "the batch": lambda x: x * 3 if x.shape[0] == 48 else x,
}


@pytest.mark.parametrize("export", [to_onnx, pytest.param(to_saved_model, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_a_size_is_refused_by_layer(name, export, path):
    model = chain((None, 2), layers.Dense(2), Step(BRANCHES[name], name="fussy"))
    with pytest.raises(ExportError, match=r"'fussy'.*input_signature"):
        export(model, path)
    assert not path.exists()


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted(BRANCHES.keys() - {"a tf.function"}))
def test_and_is_right_once_the_size_is_fixed(name, path):
    model = chain((None, 2), layers.Dense(2), Step(BRANCHES[name]))
    to_onnx(model, path, input_signature=[keras.InputSpec("float32", (48, 777, 2))])
    assert_agrees(path, model, normal(48, 777, 2))


def test_a_size_that_is_read_in_the_graph_is_right_everywhere(path):
    def step(x):
        length = x.shape[1] or ops.shape(x)[1]
        return ops.cond(length > 5, lambda: x, lambda: -x) / ops.cast(length, "float32")

    model = chain((None, 2), Step(step))
    to_onnx(model, path)
    for length in (1, 5, 6, 900):
        assert_agrees(path, model, normal(2, length, 2))


def test_a_second_export_is_refused_as_the_first_was(path):
    model = chain((None, 2), Step(tf.function(lambda x: -x if x.shape[1] == 777 else x)))
    for _ in range(2):
        with pytest.raises(ExportError, match="depends on the size"):
            to_onnx(model, path)


def test_code_that_only_checks_or_prints_a_size_exports(path):
    def step(x):
        print(f"Given {x.shape}, or {x.shape[1]} steps of {int(x.shape[2])}")
        if x.shape[1] is not None and (x.shape[1] > 5000 or x.shape[1] % 4):
            raise ValueError("It takes up to 5,000 steps, in fours.")
        return {2: x, 3: -x}[x.shape[-1]] if x.shape[-1] < 100 else 0 * x

    model = chain((None, 2), Step(step))
    to_onnx(model, path)
    assert_agrees(path, model, normal(2, 400, 2))


def axes(path):
    graph = onnx.load(path).graph
    sizes = {x.name: x.type.tensor_type.shape.dim for x in (*graph.input, *graph.output)}
    return {name: [d.dim_param or d.dim_value for d in dims] for name, dims in sizes.items()}


def test_axes_that_must_be_equal_share_a_name_and_others_do_not(path):
    ids, mask, other = (
        keras.Input((None,), dtype="int32", name=n) for n in ("ids", "mask", "other")
    )
    embed = layers.Embedding(9, 4)
    x = embed(ids) * ops.expand_dims(ops.cast(mask, "float32"), -1)
    model = keras.Model(
        [ids, mask, other], layers.MultiHeadAttention(1, 4, name="y")(x, embed(other))
    )
    to_onnx(trained(model), path)
    found = axes(path)
    assert found["ids"] == found["mask"] == found["y"][:2] != found["other"]
    assert (found["ids"][1], found["other"][1]) == ("ids_length", "other_length")
    assert {sizes[0] for sizes in found.values()} == {"batch"}
    assert_agrees(path, model, *(np.ones((2, n), "int32") for n in (3, 3, 7)))
    for shapes, name in [
        ([(2, 3), (2, 1), (2, 7)], "ids_length"),
        ([(2, 3), (2, 3), (1, 7)], "batch"),
    ]:
        with pytest.raises(Exception, match=f"every input must have the same {name}"):
            run(path, *(np.ones(shape, "int32") for shape in shapes))


def test_axes_are_named_for_what_they_are(path):
    to_onnx(chain((None, None, 3), layers.Conv2D(2, 2, 2, name="y")), path)
    assert axes(path) == {
        "x": ["batch", "height", "width", 3],
        "y": ["batch", "y_height", "y_width", 2],
    }


def from_the_mean(rows, known):
    return rows - ops.sum(known, axis=0) / ops.cast(ops.shape(known)[0], "float32")


def nearest(queries, known):
    return ops.top_k(queries @ ops.transpose(known), 5)[0]


def first_rows(rows, known):
    return rows + known[: ops.shape(rows)[0]]


@pytest.mark.parametrize("step", [from_the_mean, nearest, first_rows])
@pytest.mark.parametrize("rows", [None, (4, 9), (6, 6)], ids=["no sample", "unequal", "equal"])
def test_queries_against_a_reference_set(step, rows, path):
    model = around(Step(step), normal(1, 3), normal(1, 3))
    to_onnx(model, path, rows and [normal(n, 3, seed=n) for n in rows])
    assert (axes(path)["x0"][0], axes(path)["x1"][0]) == ("batch", "x1_rows")
    for counts in ((2, 30), (1, 5), (7, 7)):
        assert_agrees(path, model, *(normal(n, 3, seed=i) for i, n in enumerate(counts)))


def test_a_sample_shows_that_one_row_is_meant_to_broadcast(path):
    model = around(Step(ops.subtract), normal(1, 3), normal(1, 3))
    to_onnx(model, path, [normal(1, 3), normal(9, 3)])
    assert_agrees(path, model, normal(1, 3), normal(20, 3, seed=1))


def graph(nodes, edges):
    return normal(nodes, 3), np.random.default_rng(0).integers(0, nodes, (edges, 2), "int32")


@pytest.mark.parametrize("sample", [None, graph(5, 12), graph(600, 600), graph(4, 0)])
def test_a_graph_network(sample, path):
    def pass_messages(nodes, edges):
        sent = ops.take(nodes, edges[:, 1], axis=0)
        return nodes + tf.math.unsorted_segment_mean(sent, edges[:, 0], tf.shape(nodes)[0])

    model = around(Step(pass_messages), *graph(2, 2))
    assert not to_onnx(model, path, sample and list(sample)).inconclusive
    for sizes in ((7, 90), (30, 2), (3, 0)):
        assert_agrees(path, model, *graph(*sizes))


def test_rows_that_must_be_equal_and_are_not(path):
    model = around(Step(lambda a, b: ops.concatenate([a, b], 1)), normal(1, 3), normal(1, 3))
    with pytest.raises(UsageError, match="different number of examples"):
        to_onnx(model, path, [normal(2, 3), normal(5, 3)])


def test_a_sample_with_an_empty_axis(path):
    x = [normal(2, 3, 4), normal(2, 0, 4)]
    model = around(lambda *both: layers.Dense(2)(layers.Concatenate(1)(both)), *x, free=[1])
    assert not to_onnx(model, path, x).notes
    assert_agrees(path, model, *x)
    assert_agrees(path, model, x[1], x[1])


def test_the_report_lists_the_sizes_that_were_tried(path):
    report = to_onnx(chain((None, 2), layers.Dense(2)), path)
    lengths = report.sizes[axes(path)["x"][1]]
    assert lengths[:2] == [0, 1] and max(lengths) >= 200 and str(max(lengths)) in str(report)
