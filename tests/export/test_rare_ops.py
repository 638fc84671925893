"""TensorFlow's less common ops against its own kernels: on ties, edges and empty inputs."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from exporting import Step, around, assert_agrees, normal, run
from keras_rectifiers_export import ExportError, to_onnx

raw = tf.raw_ops
TIES = np.float32([[1, 1, 0, -0.5], [2, 2, 2, 2], [0.5, 1.5, 2.5, -1.5], [1, 1, 0, -0.5]])
ROWS = [normal(5, 4), TIES, TIES[:1], TIES[:0]]
IMAGES = [
    np.abs(normal(2, 5, 6, 3)),
    np.tile(TIES[None, :, :, None], 3),
    np.zeros((0, 5, 6, 3), "f"),
]
IMAGES += [np.float32([[[[1, 1, 0], [0, 1, 1], [1, 0, 1], [0, 0, 0], [1, 0, 0], [0, 0, 9]]]])]
BOXES = [[0, 0, 1, 1], [0.25, 0.5, 0.75, 0.5], [1, 1, 0, 0], [-0.3, 0.2, 1.2, 1.4]]


def ids(x, count=3):
    """One for each row, with repeats."""
    return tf.cast(tf.abs(x[:, 0]) * 2, "int32") % count


def sorted_ids(x):
    return 2 * tf.sort(ids(x))  # Some segments are empty.


def ragged(x):
    return tf.RaggedTensor.from_tensor(x, ids(x, 5))


def sparse(x):
    at = tf.where(x > 0.7)
    return tf.SparseTensor(at, tf.gather_nd(x, at), tf.shape(x, "int64"))


def crop(method, size):
    def function(x):
        boxes = tf.tile(tf.constant(BOXES, "float32"), [tf.shape(x)[0], 1])
        return tf.image.crop_and_resize(
            x, boxes, tf.range(tf.shape(boxes)[0]) // 4, size, method, 7
        )

    return function


def decoded(x, **options):
    scores = tf.stack([x, -x, x[::-1]], 1)
    lengths = tf.stack([tf.shape(x)[0], tf.shape(x)[0] // 2, 0])
    (labels,), costs = tf.nn.ctc_greedy_decoder(scores, lengths, **options)
    return [tf.sparse.to_dense(labels, -1), costs]


def suppressed(x):
    corners = tf.sigmoid(x[None, :, None, :2])
    boxes = tf.concat([corners, corners + 0.4], -1)
    return list(tf.image.combined_non_max_suppression(boxes, x[None, :, 2:], 2, 3, 0.5, 0.0))


def normalized(x, **options):
    weights = np.float32([[1, 2, -1], [0, 1, 2], [0.5, 0, 1], [1, 0, 4]])
    return tf.compat.v1.nn.fused_batch_norm(x, *weights, **options)[0]


ON_ROWS = {
    "BiasAddV1": lambda x: raw.BiasAddV1(value=x, bias=TIES[0]),
    "Concat": lambda x: raw.Concat(concat_dim=1, values=[x, -x]),
    "CTCGreedyDecoder": lambda x: [*decoded(x), *decoded(x, merge_repeated=False, blank_index=0)],
    "CombinedNonMaxSuppression": suppressed,
    "DynamicPartition": lambda x: tf.dynamic_partition(x, ids(x), 4),
    "DynamicStitch": lambda x: tf.dynamic_stitch([tf.range(tf.shape(x)[0]), ids(x, 1)], [x, -x]),
    "FakeQuantWithMinMaxArgs": lambda x: [
        tf.quantization.fake_quant_with_min_max_args(x, *settings)
        for settings in ((-1, 2.0, 2), (0, 15, 4), (0.3, 1, 8, True), (-6, 6))
    ],
    "FakeQuantWithMinMaxVars": lambda x: [
        tf.quantization.fake_quant_with_min_max_vars(x, -1.0, 2.0, 2),
        tf.quantization.fake_quant_with_min_max_vars(x, 0.0, 0.0),
        tf.quantization.fake_quant_with_min_max_vars_per_channel(x, -1 - TIES[0], TIES[1], 3),
    ],
    "Gather": lambda x: raw.Gather(params=x, indices=ids(x, 1)),
    "InvertPermutation": lambda x: tf.math.invert_permutation(tf.argsort(x[:, 0], stable=True)),
    "MatrixDiag": lambda x: raw.MatrixDiag(diagonal=x),
    "MatrixDiagPart": lambda x: raw.MatrixDiagPart(input=tf.reshape(x, [-1, 2, 2])),
    "RaggedGather": lambda x: tf.gather(ragged(x), ids(x, 1)).flat_values,
    "RaggedRange": lambda x: [
        tf.ragged.range(*bounds).flat_values
        for bounds in ([ids(x, 5)], [7, ids(x, 9), -2], [x[:, 0], 2.1, 0.5])
    ],
    "RaggedTensorToSparse": lambda x: tf.sparse.to_dense(ragged(x).to_sparse()),
    "RaggedTensorToTensor": lambda x: [
        ragged(x).to_tensor(9.0),
        ragged(x).to_tensor(shape=[None, 2]),
        tf.RaggedTensor.from_value_rowids(x, sorted_ids(x), 6).to_tensor(),
    ],
    "ReverseSequence": lambda x: [
        tf.reverse_sequence(x, ids(x, 5), 1),
        tf.reverse_sequence(tf.transpose(x), ids(x, 5), 0, 1),
    ],
    "ScatterNd": lambda x: tf.scatter_nd(ids(x)[:, None], x, [3, 4]),
    "SoftmaxCrossEntropy": lambda x: [
        tf.nn.softmax_cross_entropy_with_logits(tf.abs(x), 40 * x),
        tf.nn.sparse_softmax_cross_entropy_with_logits(ids(x), 40 * x),
    ],
    "SparseReshape": lambda x: tf.sparse.to_dense(tf.sparse.reshape(sparse(x), [-1, 2])),
    "SparseToDense": lambda x: tf.sparse.to_dense(sparse(x), -3),
    "Unique": lambda x: list(tf.unique(tf.reshape(x, [-1]))),
    "UniqueWithCounts": lambda x: list(tf.unique_with_counts(ids(x))),
    "AsString": lambda x: tf.strings.as_string(ids(x) - 1),
    "StringToNumber": lambda x: tf.strings.to_number(tf.gather(["1.5", "-2e3", " 7"], ids(x))),
}
for _kind in ("sum", "prod", "max", "min", "mean"):
    _segments = getattr(tf.math, f"segment_{_kind}")
    ON_ROWS[f"Segment {_kind}"] = lambda x, f=_segments: f(x, sorted_ids(x))
    _segments = getattr(tf.math, f"unsorted_segment_{_kind}")
    ON_ROWS[f"UnsortedSegment {_kind}"] = lambda x, f=_segments: f(x, ids(x) * 2 - 1, 5)
for _kind in ("sum", "mean", "sqrt_n"):
    _segments = getattr(tf.sparse, f"segment_{_kind}")
    ON_ROWS[f"SparseSegment {_kind}"] = lambda x, f=_segments: [
        f(x, ids(x, 1), sorted_ids(x), count) for count in (None, 6)
    ]
for _kind in ("update", "add", "sub", "max", "min"):
    _scatter = getattr(tf, f"tensor_scatter_nd_{_kind}")
    ON_ROWS[f"TensorScatter {_kind}"] = lambda x, f=_scatter: [
        f(TIES, ids(x)[:, None], x),
        f(TIES, tf.stack([ids(x), ids(x, 2)], 1), x[:, 1]),
    ]
ON_IMAGES = {
    "AdjustContrastv2": lambda x: tf.image.adjust_contrast(x, 2.0),
    "AdjustHue": lambda x: [tf.image.adjust_hue(x, delta) for delta in (0.3, -0.5)],
    "AdjustSaturation": lambda x: [tf.image.adjust_saturation(x, by) for by in (0.3, 4.0)],
    "CropAndResize": lambda x: [
        crop(method, size)(x) for method in ("bilinear", "nearest") for size in ((3, 3), (1, 4))
    ],
    "DepthToSpace": lambda x: [
        f(tf.cast(tf.tile(x, [1, 2, 2, 4]) * 9, "int64") + 2**60, 2)
        for f in (tf.nn.depth_to_space, tf.nn.space_to_depth)
    ],
    "FusedBatchNorm": lambda x: [normalized(x, is_training=flag) for flag in (False, True)],
    "MaxPoolV2": lambda x: raw.MaxPoolV2(
        input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME"
    ),
    "MaxPoolWithArgmax": lambda x: [
        y
        for flag in (False, True)
        for y in tf.nn.max_pool_with_argmax(x, 2, 2, "SAME", include_batch_in_index=flag)
    ],
}
TAKE_NO_EMPTY_INPUT = ("CTCGreedyDecoder", "MaxPoolWithArgmax")


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*ON_ROWS, *ON_IMAGES])
def test_an_op_is_its_kernel(name, path):
    function, inputs = (ON_ROWS[name], ROWS) if name in ON_ROWS else (ON_IMAGES[name], IMAGES)
    model = around(Step(function), inputs[0], free=[] if inputs is ROWS else [1, 2])
    to_onnx(model, path, inputs[0])
    for x in (x for x in inputs if len(x) or name not in TAKE_NO_EMPTY_INPUT):
        assert_agrees(path, model, x)


def test_an_op_with_no_conversion_is_refused(path):
    def differences(x):
        return tf.sparse.to_dense(tf.sets.difference(tf.cast(x, "int32"), tf.cast(-x, "int32")))

    with pytest.raises(ExportError, match="DenseToDenseSetOperation in the layer 'sets'"):
        to_onnx(around(Step(differences, name="sets"), TIES), path)


@pytest.mark.sweep
@pytest.mark.parametrize("range_given", [True, False])
@pytest.mark.parametrize("axis", [None, 1])
def test_quantize_and_dequantize(axis, range_given, path):
    low, high = (-1.5, 2.0) if axis is None else ([-1, -3, 0, -0.5], [2, 1, 1.5, 0.5])

    def coarse(x):
        quantize, choices = tf.quantization.quantize_and_dequantize_v2, [(True, False)] * 2
        if axis and range_given:  # Only this op takes a vector of ranges.
            ends = {"input_min": np.float32(low), "input_max": np.float32(high)}
            return raw.QuantizeAndDequantizeV3(input=x, num_bits=3, axis=axis, **ends)
        settings = {"num_bits": 3, "range_given": range_given, "axis": axis}
        return [
            quantize(x, low, high, signed, round_mode=mode, narrow_range=narrow, **settings)
            for signed, narrow, mode in itertools.product(*choices, ("HALF_TO_EVEN", "HALF_UP"))
        ]

    to_onnx(model := around(Step(coarse), TIES), path)
    for x in (*ROWS[:3], 0 * TIES):
        assert_agrees(path, model, x)


def test_a_spectrum_from_its_magnitude_and_phase(path):
    def halved(x):
        spectrum = tf.signal.rfft(x)
        size, phase = (tf.cast(f(spectrum), "complex64") for f in (tf.abs, tf.math.angle))
        return tf.signal.irfft(size * tf.exp(1j * phase - np.log(2)))

    to_onnx(around(Step(halved), normal(2, 16)), path)
    np.testing.assert_allclose(run(path, normal(3, 16)), normal(3, 16) / 2, atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("equation", ["bij->b", "bii->bi", "bii->b", "bij->jb", "bii,bij->bj"])
def test_an_einsum_of_large_integers_is_exact(equation, path):
    x, count = 2**60 + np.arange(18).reshape(2, 3, 3), equation.count(",") + 1
    to_onnx(around(Step(lambda x: tf.einsum(equation, *[x] * count)), x), path)
    np.testing.assert_array_equal(run(path, x), np.einsum(equation, *[x] * count), strict=True)


def test_a_class_of_characters_may_hold_nul(path):
    x = np.array(["a\0b\1c", "\0", "plain"], object)
    to_onnx(around(Step(lambda x: tf.strings.regex_replace(x, "[\0-\1c]", "_")), x), path)
    assert run(path, x).tolist() == ["a_b__", "_", "plain"]
