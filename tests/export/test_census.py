"""Every public Keras layer exports, or has a stated reason not to."""

import keras
import numpy as np
import pytest

import census
from backends import OLD_KERAS
from exporting import assert_agrees, run, trained
from keras_rectifiers_export import to_onnx


def test_no_layer_is_left_out():
    names = [*census.ROWS, *" ".join(census.NO_ROW).split()]
    assert census.public_layers() - {getattr(keras.layers, name) for name in names} == set()


@pytest.mark.skipif(OLD_KERAS, reason="the page lists layers that came later")
def test_the_docs_list_them():
    assert census.tables() in census.PAGE.read_text(), "Run python tests/census.py."


@pytest.mark.slow
@pytest.mark.parametrize("name", census.ROWS)
def test_a_layer_exports(name, path):
    model, rng = trained(census.build(name)), np.random.default_rng(0)
    to_onnx(model, path)
    for rows, size in ((3, 9), (1, 4)):
        inputs = [data.draw(rng, rows, size) for data in census.ROWS[name].inputs]
        assert_agrees(path, model, *inputs)
    # On no rows, TensorFlow's convolutions give their input's shape, so they are no reference.
    assert all(len(y) == 0 for y in keras.tree.flatten(run(path, *(x[:0] for x in inputs))))
