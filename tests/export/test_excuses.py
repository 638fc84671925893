"""Each excuse, on plain arrays: an error that needs it, and one just past it."""

import re
from pathlib import Path

import numpy as np
import pytest

from keras_rectifiers_export.check import excuses
from keras_rectifiers_export.check.difference import Difference, allowance
from keras_rectifiers_export.check.excuses import Excuse
from keras_rectifiers_export.check.policy import Policy


def one(number):
    return np.array([number])


# Whether the excuse covers a size, with one that needs it and one just past it.
EXCUSES = {
    Excuse.ROUNDING: (lambda error: error <= excuses.by_rounding(one(1e-3)), 0.00199, 0.00201),
    Excuse.SHORTCUT: (lambda error: error <= excuses.by_shortcut(one(5), one(30)), 0.0029, 0.0031),
    Excuse.NEAR_TIE: (lambda moved: excuses.is_near_tie(moved), 1, 0),
    Excuse.INNER_LAYER: (lambda error: excuses.in_inner_layer(error, 6, 1e-5), 5.9e-4, 6.1e-4),
    Excuse.HUGE_INPUTS: (lambda error: excuses.on_huge_inputs(error, 50, 100), 4.9, 5.1),
    Excuse.INNER_NAN: (excuses.is_inner_nan, np.nan, np.inf),
    Excuse.EARLIER_CHUNKS: (
        lambda error: excuses.as_in_earlier_chunks(error, 1e-5, 1, 7),
        1.99e-5,
        2.01e-5,
    ),
    Excuse.DRIFT: (lambda error: ~excuses.has_drifted(error, 3), 0.029, 0.031),
}


@pytest.mark.parametrize("excuse", Excuse)
def test_an_error_that_needs_it(excuse):
    covers, needs_it, _ = EXCUSES[excuse]
    assert covers(one(needs_it)).all()


@pytest.mark.parametrize("excuse", Excuse)
def test_an_error_just_past_it(excuse):
    covers, _, past_it = EXCUSES[excuse]
    assert not covers(one(past_it)).any()


def test_the_manual_names_each_one():
    page = (Path(__file__).parents[2] / "docs" / "checking.md").read_text("utf-8")
    assert {excuse.value for excuse in Excuse} <= set(re.findall(r"^\| (.+?) \|", page, re.M))


def test_ordinary_inputs_are_not_huge():
    assert not excuses.on_huge_inputs(one(1e-3), 50, 10).any()


def test_some_chunks_are_judged_alone_and_none_may_be_far_off():
    assert not excuses.as_in_earlier_chunks(one(1e-6), 1e-5, 1, 8).any()
    assert not excuses.as_in_earlier_chunks(one(1.01e-3), 0.5, 1, 7).any()


def test_noise_that_overflows_allows_nothing():
    assert excuses.by_rounding(one(np.inf)) == 0


def test_an_inner_layer_in_half_precision_may_not_be_visibly_off():
    assert excuses.in_inner_layer(np.array([0.0099, 0.0101]), 1, 4e-3).tolist() == [True, False]


def test_an_example_is_unstable_only_as_far_as_the_noise_shows():
    wrong, moved = np.array([40, 41, 0]), np.array([10, 10, 0])
    assert excuses.is_unstable(wrong, moved).tolist() == [True, False, False]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_no_excuse_covers_an_infinity_or_a_nan_in_the_file_alone(value):
    expected = np.float32([1, 2])
    for excuse in set(Excuse) - {Excuse.INNER_NAN}:
        difference = Difference(expected, np.float32([1, value]), 0.0)
        difference.excuse(excuse, np.array([True]))
        assert difference.places.tolist() == [1]


def test_a_large_column_allows_nothing_in_a_small_one():
    expected = np.float32([[1000, 0.5], [2000, 0.25]])
    actual = expected + np.float32([[0.005, 4e-6], [0.005, 6e-6]])
    assert Difference(expected, actual, allowance(expected, Policy())).places.tolist() == [3]
