"""Swapping and measuring Mixture, APL and Maxout."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_rectifiers as kr

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")


def network(*steps):
    return keras.Sequential([keras.Input((4,)), *steps])


def names_in(model):
    return [site.name for site in kr.find_sites(model)]


def test_each_site_gets_a_mixture_of_its_own_and_one_part_can_take_its_place(tmp_path):
    model = network(layers.Dense(6, "relu", name="inner"), layers.ReLU(name="outer"))
    mixed = kr.swap_activations(model, "relu", kr.Mixture(["tanh", kr.PReLU(axis=-1)], axis=-1))
    assert names_in(mixed) == ["mixture", "mixture"]
    assert len(mixed.trainable_weights) == 2 + 2 * 2
    mixed.save(tmp_path / "mixed.keras")
    mixed = keras.saving.load_model(tmp_path / "mixed.keras")
    assert mixed.get_layer("inner").activation.shares.shape == (2, 6)

    def formula(x):
        return (np.tanh(x) + np.maximum(x, x / 4)) / 2

    hidden = X @ model.get_weights()[0]
    np.testing.assert_allclose(mixed.predict_on_batch(X), formula(formula(hidden)), atol=1e-6)
    chosen = kr.swap_activations(mixed, "mixture", "tanh")
    np.testing.assert_allclose(chosen.predict_on_batch(X), np.tanh(np.tanh(hidden)), atol=1e-6)


def test_the_random_parts_of_two_sites_draw_apart():
    x = keras.Input((4,))
    model = keras.Model(x, [layers.ReLU()(x), layers.ReLU()(x)])
    mixed = kr.swap_activations(model, "relu", kr.Mixture([kr.RReLU(seed=1)]))
    first, second = map(keras.ops.convert_to_numpy, mixed(-np.abs(X), training=True))
    assert (first != second).mean() > 0.9


def test_apl_takes_the_place_of_relu_without_a_change():
    model = network(layers.Dense(6, "relu"), layers.Dense(2))
    swapped = kr.swap_activations(model, "relu", "apl")
    assert names_in(swapped) == ["apl"]
    np.testing.assert_allclose(swapped.predict_on_batch(X), model.predict_on_batch(X), atol=1e-6)


def test_maxout_swaps_only_with_what_narrows_alike():
    model = network(kr.Maxout(), layers.Dense(2, "relu"))
    gated = kr.swap_activations(model, "maxout", kr.ReGLU())
    expected = ((X[:, :2] * X[:, 2:].clip(0)) @ model.get_weights()[0]).clip(0)
    np.testing.assert_allclose(gated.predict_on_batch(X), expected, atol=1e-6)
    for old, new in (("maxout", "relu"), ("relu", kr.Maxout()), ("maxout", kr.Maxout(4))):
        with pytest.raises(ValueError, match="other widths"):
            kr.swap_activations(model, old, new)


def test_statistics():
    steps = [kr.Maxout(name="maxout"), kr.Mixture(["relu", "sigmoid"], name="mixture")]
    stats = kr.activation_stats(network(*steps), X)
    assert list(stats) == ["maxout", "mixture"] and not stats.skipped
    largest = np.maximum(X[:, ::2], X[:, 1::2])
    mixed = (largest.clip(0) + 1 / (1 + np.exp(-largest))) / 2
    for name, y in (("maxout", largest), ("mixture", mixed)):
        np.testing.assert_allclose([stats[name].mean, stats[name].std], [y.mean(), y.std()], 1e-5)
        np.testing.assert_allclose(stats[name].firing, (largest > 0).mean(axis=0))
