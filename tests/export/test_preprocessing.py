"""Lookups, text and sound, from raw inputs."""

import re

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from exporting import Step, around, assert_agrees, chain, normal, run, texts, trained
from keras_rectifiers_export import ExportError, to_onnx, to_saved_model

MODES = ["int", "one_hot", "multi_hot", "count", "tf_idf"]
WORDS = texts(["red", "", "grün"], ["[UNK]", "red", "red"], ["<pad>", "RED", "東京"])
NUMBERS = np.int64([[4, 0, -7], [-1, 4, 4], [2**40, -(2**40), 13]])
CORPUS = ["The cat sat.", "the DOG, the cat!", "Café été naïve", "it's a well-known fact", "a b c"]
SENTENCES = texts(
    *CORPUS,
    "",
    " \t\n ",
    "...!?",
    "  the\tcat\nsat\r\non\x0bthe\x0cmat  ",
    "CAFÉ Été, 東京 😀\u00a0cat\u2003the",
    "c,a,t t-h-e " + "".join(map(chr, range(1, 128))),
    "[UNK] [unk] the" + " cat," * 300,
)


def lookup(kind, mode, **options):
    vocabulary = ["red", "grün", "blue"] if kind is layers.StringLookup else [4, -7, 2**40]
    weights = {"idf_weights": [0.5, 2.0, 3.0]} if mode == "tf_idf" else {}
    return kind(vocabulary=vocabulary, output_mode=mode, **weights, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options", [{}, {"mask_token": "<pad>"}, {"max_tokens": 9, "pad_to_max_tokens": True}]
)
def test_string_lookup(mode, options, path):
    model = around(
        lookup(layers.StringLookup, mode, **options), WORDS, free=[] if mode == "one_hot" else [1]
    )
    to_onnx(model, path, opset=17)
    assert_agrees(path, model, WORDS)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"mask_token": 0}, {"num_oov_indices": 3}])
def test_integer_lookup(mode, options, path):
    model = around(lookup(layers.IntegerLookup, mode, **options), NUMBERS)
    to_onnx(model, path)
    assert_agrees(path, model, NUMBERS)


@pytest.mark.parametrize(
    ("kind", "mask"), [(layers.StringLookup, "<pad>"), (layers.IntegerLookup, 0)]
)
def test_inverted_lookups(kind, mask, path):
    ids = np.arange(-2, 8).reshape(2, 5)
    model = around(
        lambda x: [lookup(kind, "int", invert=True, mask_token=m)(x) for m in (None, mask)], ids
    )
    to_onnx(model, path)
    assert_agrees(path, model, ids)


def test_a_lookup_with_no_slot_for_unknown_words_fails_on_one(path):
    model = around(lookup(layers.StringLookup, "int", num_oov_indices=0), WORDS)
    to_onnx(model, path)
    assert run(path, texts(["blue", "red", "grün"])).tolist() == [[2, 0, 1]]
    with pytest.raises(InvalidArgument):
        run(path, WORDS)


def test_a_vocabulary_from_a_file_and_a_sparse_encoding(path, tmp_path):
    (tmp_path / "words.txt").write_text("red\ngrün\n", "utf-8")
    encode = layers.StringLookup(
        vocabulary=str(tmp_path / "words.txt"), output_mode="multi_hot", sparse=True
    )
    model = trained(around(lambda x: layers.Dense(2)(encode(x)), WORDS))
    to_onnx(model, path)
    assert_agrees(path, model, WORDS)
    for _ in range(2):  # Its own assets don't keep a SavedModel from being replaced.
        assert to_saved_model(model, tmp_path / "saved").passed


@pytest.mark.parametrize("mode", MODES[:4])
def test_discretization(mode, path):
    x = np.float32([[-1, 0.1, 0.0999], [np.nan, 5, -np.inf]])
    model = around(layers.Discretization([-1, 0.1, 2], output_mode=mode), x)
    to_onnx(model, path)
    assert_agrees(path, model, x)


def strip_tags(x):
    x = tf.strings.regex_replace(tf.strings.lower(x), "<br />", " ")
    return tf.strings.regex_replace(x, f"[{re.escape(',.!')}0-9]", "")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"output_sequence_length": 4},
        {"standardize": "lower"},
        {"standardize": "strip_punctuation", "max_tokens": 5},
        {"standardize": None, "split": None},
        {"standardize": strip_tags},
        {"split": "character"},
        {"split": "character", "ngrams": 2, "output_mode": "count"},
        {"ngrams": 3},
        {"ngrams": (2, 3), "output_sequence_length": 7},
        {"output_mode": "multi_hot", "ngrams": 2},
        {"output_mode": "count", "max_tokens": 50, "pad_to_max_tokens": True},
        {"output_mode": "tf_idf"},
    ],
)
def test_text_vectorization(options, path):
    layer = layers.TextVectorization(**options)
    layer.adapt(CORPUS)
    model = chain((), layer, dtype="string")
    report = to_onnx(model, path)
    assert not report.inconclusive
    for batch in (SENTENCES, SENTENCES[5:8], SENTENCES[5:6], texts("the<br />cat")):
        assert_agrees(path, model, batch)
    domains = {entry.domain for entry in onnx.load(path).opset_import} - {"", "ai.onnx.ml"}
    assert bool(domains) == (options.get("split") == "character") == ("Tokenizer" in str(report))


def test_a_text_classifier_from_a_list_of_strings(path):
    vectorize = layers.TextVectorization()
    vectorize.adapt(CORPUS)
    steps = [layers.Embedding(30, 4, mask_zero=True), layers.Bidirectional(layers.GRU(2))]
    model = trained(chain((1,), vectorize, *steps, layers.Dense(2), dtype="string"))
    assert "sample of 5" in to_onnx(model, path, CORPUS).cases
    assert_agrees(path, model, SENTENCES[:, None])
    with pytest.raises(ExportError, match="opset=20"):
        to_onnx(model, path, opset=18)


def test_a_feature_space(path):
    features = keras.utils.FeatureSpace
    rows = {
        "age": np.float32([20, 35, 50]),
        "town": texts("Oslo", "Köln", "Oslo"),
        "kids": np.int64([0, 2, 2]),
        "pay": np.float32([1, 2, 4]),
    }
    space = features(
        {
            "age": features.float_discretized(3),
            "town": "string_categorical",
            "kids": "integer_categorical",
            "pay": "float_normalized",
        }
    )
    space.adapt(tf.data.Dataset.from_tensor_slices(rows))
    model = trained(keras.Model(space.get_inputs(), layers.Dense(2)(space.get_encoded_features())))
    to_onnx(model, path, rows)
    fresh = {
        "age": np.float32([[35], [99]]),
        "kids": np.int32([[7], [0]]),
        "pay": np.float32([[0], [9]]),
        "town": texts(["Köln"], ["Rome"]),
    }
    expected = model.predict({name: tf.constant(x) for name, x in fresh.items()}, verbose=0)
    np.testing.assert_allclose(run(path, *fresh.values()), expected, atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options", [{}, {"power_to_db": False, "fft_length": 400, "window": "hamming"}]
)
def test_a_mel_spectrogram_at_any_length(options, path):
    model = chain(
        (None,),
        layers.MelSpectrogram(
            **({"fft_length": 2048, "num_mel_bins": 16} | options), sequence_stride=100
        ),
    )
    to_onnx(model, path)
    for length in (2500, 16001):
        assert_agrees(path, model, normal(2, length))


def hashed():
    word, number = keras.Input((1,), dtype="string"), keras.Input((2,))
    ids = layers.Hashing(5, name="hash")(word)
    buckets = layers.StringLookup(vocabulary=["a"], num_oov_indices=2, name="buckets")(word)
    parts = [layers.Flatten()(layers.Embedding(5, 2)(x)) for x in (ids, buckets)]
    return keras.Model(
        [word, number], layers.concatenate([*parts, Step(tf.math.digamma, name="odd")(number)])
    )


def test_a_refusal_lists_every_layer_and_its_ways_out_work(path):
    with pytest.raises(ExportError) as caught:
        to_onnx(hashed(), path)
    for part in ("'hash'", "'buckets'", "'odd'", "num_oov_indices=1", "to_saved_model"):
        assert part in str(caught.value)
    assert to_saved_model(hashed(), path.with_name("saved")).passed
    word = keras.Input((1,), dtype="string")
    hashing_layer = layers.Hashing(5)
    model = keras.Model(word, layers.Embedding(5, 2)(hashing_layer(word)))
    to_onnx(keras.Model(hashing_layer.output, model.output), path)
    np.testing.assert_array_equal(
        run(path, np.asarray(hashing_layer([["cat"]]))), model(tf.constant([["cat"]]))
    )
