import io

import keras
import numpy as np
import pytest
from matplotlib import pyplot

import keras_rectifiers as kr
from reference import ROWS, evaluate


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def line(axes, label):
    return next(each for each in axes.lines if each.get_label() == label).get_data()


def test_the_curves_are_the_activations_and_their_derivatives():
    figure = kr.plot()
    assert {axes.get_title() for axes in figure.axes} == set(ROWS)
    for axes in figure.axes:
        row = ROWS[axes.get_title()]
        for label, formula in (("value", row.value), ("derivative", row.derivative)):
            x, y = (array[3::10] for array in line(axes, label))
            np.testing.assert_allclose(y, evaluate(formula, x), atol=1e-3)


def test_the_range_of_rrelu_and_both_modes_of_trec():
    rrelu, trec = kr.plot(kr.RReLU(0.1, 0.5), "trec").axes
    band = rrelu.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[band[:, 0] == -4, 1]), [-2, -0.4], rtol=1e-6)
    x, y = line(trec, "in training")
    assert np.isnan(y).sum() == 1
    np.testing.assert_array_equal(y[~np.isnan(y)], (x * (x > 1))[~np.isnan(y)])


def test_a_users_name_stays_text_and_their_layer_unbuilt():
    layer = keras.layers.Activation(lambda x: x * x, name=r"$\nope$")
    unbuilt = kr.PReLU(axis=-1)
    figure = kr.plot([layer, unbuilt, keras.activations.selu])
    figure.savefig(io.BytesIO())
    assert [axes.get_title() for axes in figure.axes] == [r"$\nope$", "prelu", "selu"]
    assert not unbuilt.built


def test_a_slope_per_channel_is_drawn_as_its_range_and_median():
    layer = kr.PReLU(axis=-1, channels=5)
    layer.set_weights([np.float32([0.9, 0.1, 0.2, -0.5, 0.3])])
    (axes,) = kr.plot(layer).axes
    x, y = line(axes, "value")
    np.testing.assert_allclose(y, np.maximum(x, 0.2 * x), atol=1e-6)
    band = axes.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[band[:, 0] == -4, 1]), [-3.6, 2], rtol=1e-6)


def test_firing_rates_by_site():
    steps = [kr.ReLU(name=r"$\nope$"), kr.TopK(1, name="code")]
    model = keras.Sequential([keras.Input((4,)), *steps])
    x = np.float32([[2, 1, 0, -1]] * 999 + [[0, 0, 1, -1]])
    figure = kr.plot(kr.activation_stats(model, x))
    figure.savefig(io.BytesIO())
    assert [axes.get_title() for axes in figure.axes] == [
        "$\\nope$\nrelu, 25.0% dead",
        "code\ntop_k, 50.0% dead",
    ]
    *bins, dead = (bar.get_height() for bar in figure.axes[0].patches)
    assert (dead, bins[0], bins[-1], sum(bins)) == (1, 1, 2, 3)


def test_top_k_has_no_curve():
    with pytest.raises(ValueError, match="activation_stats"):
        kr.plot(kr.TopK(2))


def test_a_mixture_is_drawn_over_its_parts():
    layer = kr.Mixture(["relu", kr.PReLU(0.5, axis=-1), "tanh"], axis=-1, convex=False)
    layer.build((None, 3))
    layer.share.assign(np.float32([[0.5] * 3, [0.25] * 3, [2.0] * 3]))
    (axes,) = kr.plot(layer).axes
    x, y = line(axes, "value")
    parts = {"0.50 relu": x.clip(0), "0.25 prelu": np.maximum(x, x / 2), "2.00 tanh": np.tanh(x)}
    for label, expected in parts.items():
        np.testing.assert_allclose(line(axes, label)[1], expected, atol=1e-6)
    np.testing.assert_allclose(y, np.dot([0.5, 0.25, 2], list(parts.values())), atol=1e-5)


def test_maxout_is_drawn_against_one_piece():
    x, y = line(kr.plot(kr.Maxout(3)).axes[0], "value")
    np.testing.assert_array_equal(y, x.clip(0))
