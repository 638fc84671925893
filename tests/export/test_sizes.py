"""Dynamic sizes: their names, and Python code that branches on them."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers, ops

from exporting import Step, assert_agrees, chain, normal, trained
from keras_rectifiers_export import ExportError, to_onnx, to_saved_model

BRANCHES = {
    "equal to 1": lambda x: x if x.shape[1] == 1 else ops.cumsum(x, 1) / 2,
    "equal to a large size": lambda x: -x if x.shape[1] == 777 else x,
    "above a limit": lambda x: x[:, :1000] if x.shape[1] and x.shape[1] > 1000 else x,
    "odd": lambda x: x * 2 if (x.shape[1] or 0) % 2 else x,
    "a number from the size": lambda x: x / (x.shape[1] or 1),
    "the batch": lambda x: x * 3 if x.shape[0] == 48 else x,
}


@pytest.mark.parametrize("export", [to_onnx, to_saved_model])
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_a_size_is_refused_by_layer(name, export, path):
    model = chain((None, 2), layers.Dense(2), Step(BRANCHES[name], name="fussy"))
    with pytest.raises(ExportError, match=r"'fussy'.*input_signature"):
        export(model, path)
    assert not path.exists()


@pytest.mark.parametrize("name", BRANCHES)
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
    assert {sizes[0] for sizes in found.values()} == {"batch"}
    assert_agrees(path, model, *(np.ones((2, n), "int32") for n in (3, 3, 7)))


def test_the_report_lists_the_sizes_that_were_tried(path):
    report = to_onnx(chain((None, 2), layers.Dense(2)), path)
    lengths = report.sizes[axes(path)["x"][1]]
    assert min(lengths) == 1 and max(lengths) >= 200 and str(max(lengths)) in str(report)
