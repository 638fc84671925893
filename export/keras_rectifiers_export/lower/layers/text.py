"""TextVectorization on dense tensors, with "" for the places that a ragged one would leave out."""

import functools
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from ...aliases import Layer, TfTensor
from ...capture.sources.base import stock_name
from ...graph import shapes
from ...graph.builder import Builder
from ...graph.values import dims
from .. import quirks
from ..ops import strings
from ..registry import stand_in

Value = ir.Value

_SPLITS = ("whitespace", "character")


def vectorization(layer: Layer, inputs: TfTensor) -> Any:
    config = layer.get_config()
    standardize, split, ngrams = (config[key] for key in ("standardize", "split", "ngrams"))
    if config["ragged"] or split not in _SPLITS or inputs.shape[1:].as_list() not in ([], [1]):
        return NotImplemented
    if standardize in ("lower", "lower_and_strip_punctuation"):
        inputs = tf.strings.lower(inputs)
    if standardize in ("strip_punctuation", "lower_and_strip_punctuation"):
        inputs = tf.strings.regex_replace(inputs, f"[{re.escape(string.punctuation)}]", "")
    inputs = standardize(inputs) if callable(standardize) else inputs
    widths = range(1, ngrams + 1) if isinstance(ngrams, int) else ngrams
    length = config["output_sequence_length"]

    def emit(op: Builder, texts: Value) -> Value:
        tokens = (_words if split == "whitespace" else _characters)(op, op.reshape(texts, -1))
        tokens = _ngrams(op, tokens, widths) if widths else tokens
        if length:
            blanks = op.fill("", object, op.size(tokens, 0), length)
            tokens = op.cut(op.Concat(tokens, blanks, axis=1), 1, 0, length)
        return tokens

    tokens = stand_in(emit, [inputs], tf.TensorSpec((inputs.shape[0], length), tf.string))
    (lookup,) = (x for x in vars(layer).values() if stock_name(x) == "StringLookup")
    return lookup.call(tokens)  # "" is its mask token.


def _is_token(op: Builder, tokens: Value) -> Value:
    return op.Not(strings.equal(op, tokens, op.value("")))


def _packed(op: Builder, tokens: Value, keep: Value) -> Value:
    """Each row's kept tokens at its front, cut to the longest row."""
    rows, width = op.sizes(tokens)
    flags = op.Concat(op.cast(keep, "int32"), op.fill(0, "int32", rows, 1), axis=1)
    longest = op.reduce("Max", op.reduce("Sum", flags, [1]), [0])
    found, order = quirks.top_k(op, flags, op.vector(op.Max(longest, 1)), 1)
    padded = op.Concat(tokens, strings.blank_column(op, tokens), axis=1)
    packed = op.GatherElements(padded, op.Where(op.cast(found, "bool"), order, width), axis=1)
    return op.cut(packed, 1, 0, longest)


def _words(op: Builder, texts: Value) -> Value:
    for space in "\t\n\v\f\r":  # onnxruntime takes only " " for white space.
        texts = strings.replace(op, texts, space, " ")
    pieces, _ = op.node("StringSplit", [texts], {"delimiter": " "}, 2)
    return _packed(op, pieces, _is_token(op, pieces))


def _characters(op: Builder, texts: Value) -> Value:
    """No standard op takes a string apart, so this is onnxruntime's own."""
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "", "separators": [""]}
    # It gives no columns at all, in another shape, if every text is empty.
    op.require_opset(20)
    marked = op.StringConcat(np.array("."), texts)
    (tokens,) = op.node("Tokenizer", [marked], settings, domain="com.microsoft")
    tokens.type = texts.type
    shapes.refine(tokens, [dims(texts)[0], None])
    return op.cut(tokens, 1, 1)


def _ngrams(op: Builder, tokens: Value, widths: Sequence[int]) -> Value:
    rows, count = op.sizes(tokens)
    padded = op.Concat(tokens, op.fill("", object, rows, max(widths)), axis=1)
    shifted = [op.cut(padded, 1, start, op.Add(count, start)) for start in range(max(widths))]

    def join(a: Value, b: Value) -> Value:
        return op.StringConcat(op.StringConcat(a, np.array(" ")), b)

    grams = [functools.reduce(join, shifted[:width]) for width in widths]
    complete = [_is_token(op, shifted[width - 1]) for width in widths]
    return _packed(op, op.Concat(*grams, axis=1), op.Concat(*complete, axis=1))
