import keras
import numpy as np
import onnx
import pytest
import scipy.stats
import tensorflow as tf
from keras import layers, ops
from onnx import numpy_helper

import keras_rectifiers as kr
from exporting import Step, chain, normal, ops_in, run, trained
from keras_rectifiers_export import ExportError, UsageError, progress, to_onnx, verify
from keras_rectifiers_export.inputs.samples import Sample
from keras_rectifiers_export.quantize import calibration


def classifier():
    steps = [layers.Dense(128, "gelu", name="a"), layers.Dense(128, kr.RReLU(), name="b")]
    return chain((64,), *steps, layers.Dense(10, "softmax", name="scores"))


def images():
    steps = [layers.Conv2D(32, 3), layers.BatchNormalization(), kr.SiLU(), layers.Conv2D(32, 3, 2)]
    return trained(
        chain((9, 9, 3), *steps, kr.ReLU(), layers.Flatten(), layers.Dense(10, name="scores"))
    )


def stored(path):
    return [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]


def error(got, want):
    return np.sqrt(np.mean(np.square(got - want)) / np.var(want))


def worst_column(got, want):
    return (np.sqrt(np.mean(np.square(got - want), 0)) / want.std(0)).max()


@pytest.mark.parametrize(("make", "kind"), [(classifier, "dynamic"), (images, "static")])
def test_the_file_is_small_right_and_the_same_each_time(make, kind, path):
    model = make()
    model.compile(loss="categorical_crossentropy")
    x, unseen = (normal(200, *model.input_shape[1:], seed=seed) for seed in (0, 1))
    report = to_onnx(model, path, x, dtype="int8")
    assert report.dtype == "int8" and kind in " ".join(report.notes)
    assert report.size == path.stat().st_size < 0.45 * report.float32_size
    assert report.seconds > 0 and report.float32_seconds > 0
    got, want = run(path, unseen), model.predict(unseen, verbose=0)
    assert error(got, want) < 0.1
    assert report.output_errors["scores"] == pytest.approx(error(got, want), rel=0.5)
    agreement = np.mean(got.argmax(1) == want.argmax(1))
    assert report.top1_agreement["scores"] == pytest.approx(agreement, abs=0.08)

    first = path.read_bytes()
    to_onnx(model, path, x, dtype="int8")
    assert path.read_bytes() == first

    # Without VNNI, two products of a byte and a weight are added in 16 bits.
    weights = [a for a in stored(path) if a.dtype == "int8" and a.ndim > 1]
    assert weights and 2 * 255 * max(np.abs(a.astype(int)).max() for a in weights) < 2**15

    assert verify(model, path, unseen, dtype="int8").top1_agreement["scores"] == agreement
    strict = verify(model, path, unseen)
    assert not strict.passed and 'dtype="int8"' in " ".join(strict.notes)


def touchy(*after):
    """The second layer takes the difference of pairs of large and nearly equal values."""
    steps = [layers.Dense(n, name=name) for n, name in [(64, "first"), (32, "touchy"), (9, "last")]]
    model = chain((32,), *steps, *after)
    large = 100 * normal(32, 32) / 6
    steps[0].kernel.assign(np.hstack([large + np.eye(32), large]))
    steps[1].kernel.assign(np.vstack([np.eye(32), -np.eye(32)]))
    steps[2].bias.assign(10 * np.arange(9) * (not after))
    return model


def test_each_column_is_held_to_its_own_spread(path):
    model, x = touchy(), normal(400, 32)
    report = to_onnx(model, path, x, dtype="int8")
    assert sorted(report.float32_layers) == ["first", "touchy"] and "touchy" in str(report)
    actual = worst_column(run(path, x), model.predict(x, verbose=0))
    low, high = report.error_intervals["last"]
    assert ops_in(path)["MatMulInteger"] == 1 and 0.9 * low < actual < 1.1 * high < 0.05


def test_features_in_other_units(path):
    units = np.float32([1000, 0.001] + [1] * 14)
    model, x = chain((16,), layers.Dense(64, "relu"), layers.Dense(9)), normal(400, 16) * units
    model.layers[0].kernel.assign(model.layers[0].kernel / units[:, None])
    model.compile(loss="mse")
    assert to_onnx(model, path, x, dtype="int8").float32_layers == []
    assert worst_column(run(path, x), model.predict(x, verbose=0)) < 0.05


@pytest.mark.parametrize("opset", [17, 20, 28])
def test_a_row_does_not_depend_on_its_batch(opset, path):
    model, x = classifier(), normal(200, 64)
    try:
        to_onnx(model, path, x, dtype="int8", opset=opset)
    except UsageError:
        pytest.skip("The opset is too new for this onnxruntime.")
    batch = x[:8].copy()
    batch[0, 0], batch[1, 0], batch[2] = 1e6, np.nan, 0
    together = run(path, batch)
    np.testing.assert_allclose(together[2:], [run(path, x[None])[0] for x in batch[2:]], 1e-5)
    assert np.isnan(together[1]).all()
    assert error(together[2:], model.predict(batch[2:], verbose=0)) < 0.1


def test_channels_of_other_sizes_between_convolutions(path):
    steps = [layers.Conv2D(8, 3, activation="relu"), layers.MaxPooling2D(), layers.Conv2D(3, 1)]
    model, x, units = chain((6, 6, 3), *steps), normal(200, 6, 6, 3), np.logspace(0, 2, 8)
    steps[0].kernel.assign(steps[0].kernel * units)
    steps[2].kernel.assign(steps[2].kernel / units[:, None])
    assert to_onnx(model, path, x, dtype="int8", rtol=0.1).float32_layers == []
    assert error(run(path, x), model.predict(x, verbose=0)) < 0.1


def swapped(path, model, x, change):
    """The verdict on a file that gives `change` of what the model does."""
    to_onnx(keras.Model(model.inputs[0], Step(change)(model.outputs[0])), path)
    return verify(model, path, x, dtype="int8")


def test_a_rare_label_is_judged_on_its_own_rows(path):
    x = normal(1000, 4)
    x[:, 0] = np.arange(1000) < 6
    alarm = chain((4,), Step(lambda x: x[:, :1] > 0.5))
    report = swapped(path, alarm, x, lambda y: ops.logical_and(y, False))
    assert "For the class True, 100.0%" in report.failures[0]


@pytest.mark.parametrize(("gap", "passes"), [(0.05, True), (1.0, False)])
def test_only_near_ties_may_flip(gap, passes, path):
    x = np.zeros((1000, 2), "float32")
    x[:, 1] = np.where(np.arange(1000) < 20, -gap, 30 * (-1) ** np.arange(1000))
    model = chain((2,), layers.Dense(2, kernel_initializer="identity"))
    model.compile(loss=keras.losses.CategoricalCrossentropy(from_logits=True))
    report = swapped(path, model, x, lambda y: y + np.float32([0, 1.1 * gap]))
    assert report.passed == passes and list(report.top1_agreement.values()) == [0.98]
    assert list(report.clear_agreement.values()) == [1.0 if passes else 0.98]


def test_a_small_sample_is_inconclusive_and_says_what_is_needed(path):
    model = classifier()
    report = to_onnx(model, path, normal(64, 64), dtype="int8")
    assert report.inconclusive and report.examples == 32 and "Give about 508" in str(report)
    reference = scipy.stats.binomtest(32, 32).proportion_ci(method="wilson")
    assert report.agreement_intervals["scores"] == pytest.approx(reference, abs=1e-4)
    report = to_onnx(model, path, normal(2000, 64), dtype="int8")
    assert not report.inconclusive and report.agreement_intervals["scores"][0] >= 0.99


def test_it_is_judged_on_rows_that_it_did_not_calibrate_on(path):
    """In those rows alone, the values are too small for the range that the others set."""
    x = normal(40, 9, 9, 3)
    _, (held_out,) = (part.groups for part in calibration.split(Sample([[np.arange(40)]])))
    x[held_out[0]] /= 50
    with pytest.raises(ExportError, match="rtol"):
        to_onnx(chain((9, 9, 3), layers.Conv2D(8, 3)), path, x, dtype="int8")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        ("float32", {"channels_first": ["x"]}),
        ("float32", {"opset": 17}),
        ("uint8", {}),
    ],
)
def test_an_input_larger_than_the_samples_is_not_clipped(dtype, options, path):
    steps = [layers.Conv1D(16, 3, activation="relu") for _ in range(2)]
    scaled = layers.Rescaling(0.25, -8) if dtype == "uint8" else layers.Identity()
    model = chain(
        (32, 2), scaled, *steps, layers.GlobalMaxPooling1D(), layers.Dense(3), dtype=dtype
    )
    model.compile(loss="mse")
    x = normal(608, 32, 2) * np.float32([1, 0.2])
    x[600, 10:14, 0] += 12
    x[601, 10:14, 1] += 2.5  # Within the other channel's range.
    x = (32 + 4 * x if dtype == "uint8" else x).astype(dtype)
    to_onnx(model, path, x[:600], dtype="int8", rtol=0.2, **options)
    assert ops_in(path)["QuantizeLinear"] > 2
    fed = np.moveaxis(x[600:], -1, 1).copy() if "channels_first" in options else x[600:]
    got, want = run(path, fed), model.predict(x[600:], verbose=0)
    assert (np.abs(got - want)[:2].max(1) < 0.05 * np.abs(want)[:2].max(1)).all()
    np.testing.assert_allclose(got[2:], run(path, fed[2:]), 1e-6)


def test_a_nan_is_not_lost_in_a_convolution(path):
    model, x = chain((6, 6, 3), layers.Conv2D(8, 3)), normal(200, 6, 6, 3)
    to_onnx(model, path, x, dtype="int8")
    x[0, 0, 0, 0] = np.nan
    np.testing.assert_array_equal(np.isnan(run(path, x)), np.isnan(model.predict(x, verbose=0)))


def test_anyones_file_that_clips_is_inconclusive(path):
    model, x = chain((4,), layers.Dense(4)), normal(600, 4)
    report = swapped(path, model, x, lambda y: ops.clip(y, -5, 5))
    assert report.passed and "inconclusive for inputs larger than the sample's" in str(report)


def test_a_class_that_never_occurred_is_inconclusive(path):
    rare = layers.Dense(1, "sigmoid", bias_initializer=keras.initializers.Constant(-9.0))
    model, x = chain((16,), layers.Dense(16), rare), normal(1000, 16)
    model.compile(loss="binary_crossentropy")
    report = to_onnx(model, path, x, dtype="int8")
    assert report.inconclusive and "never gave the class 1" in str(report)
    rare.bias.assign([0])
    assert not to_onnx(model, path, x, dtype="int8").inconclusive


def test_the_search_shows_how_far_it_has_got(path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    to_onnx(touchy(), path, normal(400, 32), dtype="int8")
    shown = capsys.readouterr().err
    assert "quantizing: try 1, with 0 of 3 layers in float32" in shown
    assert "try 2, with" in shown and "measuring layer 3 of 3" in shown


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: iter(data.repeat())])
def test_calibration_draws_from_across_a_dataset(wrap, path):
    model = chain((4, 4, 3), layers.Conv2D(8, 3), layers.GlobalAveragePooling2D())
    x = np.random.default_rng(0).random((4400, 4, 4, 3), "float32")
    x[:2200] *= 0.3
    data = wrap(tf.data.Dataset.from_tensor_slices(x).batch(200))
    assert "from across" in str(to_onnx(model, path, data, dtype="int8"))
    assert worst_column(run(path, x), model.predict(x, verbose=0)) < 0.05


def test_a_table_has_a_scale_for_each_row(path):
    model = chain((3,), layers.Embedding(50, 64), dtype="int32")
    model.layers[0].embeddings.assign(normal(50, 64) * np.logspace(-3, 0, 50)[:, None])
    ids = np.arange(600).reshape(200, 3).astype("int32") % 50
    to_onnx(model, path, ids, dtype="int8")
    got, want = run(path, ids), model.predict(ids, verbose=0)
    assert (np.abs(got - want).max(2) <= np.abs(want).max(2) / 253).all()


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("float16", 2), ("int8", 1)])
def test_a_tied_table_is_stored_once(dtype, size, path):
    ids, table = keras.Input((5,), dtype="int32"), layers.ReversibleEmbedding(2000, 128)
    model = keras.Model(ids, table(layers.Dense(128, "tanh")(table(ids)) * 3, reverse=True))
    x = np.random.default_rng(0).integers(0, 2000, (40, 5), "int32")
    to_onnx(model, path, x, dtype=dtype)
    assert path.stat().st_size < 1.1 * size * model.count_params()
    assert error(run(path, x), model.predict(x, verbose=0)) < 0.05


def test_a_limit_that_cannot_be_met_writes_nothing(path):
    with pytest.raises(ExportError, match="Raise rtol") as caught:
        to_onnx(classifier(), path, normal(50, 64), dtype="int8", rtol=1e-5)
    assert caught.value.report.output_errors["scores"] > 1e-5
    assert not list(path.parent.iterdir())


def test_it_needs_a_sample_and_weights(path):
    for sample in (None, normal(1, 64)):
        with pytest.raises(UsageError, match="needs a sample"):
            to_onnx(classifier(), path, sample, dtype="int8")
    with pytest.raises(ExportError, match="no Dense"):
        to_onnx(chain((3,), kr.ReLU()), path, normal(9, 3), dtype="int8")


def test_a_model_with_raw_text_and_a_recurrent_layer(path):
    words = [f"w{number}" for number in range(300)]
    steps = [layers.TextVectorization(vocabulary=words), layers.Embedding(302, 32, mask_zero=True)]
    model = chain((), *steps, layers.LSTM(16), layers.Dense(4), dtype="string")
    x = np.array([" ".join(np.random.choice(words, 1 + n % 9)) for n in range(60)], object)
    to_onnx(model, path, list(x), dtype="int8")
    assert [a.itemsize for a in stored(path) if a.shape == (302, 32)] == [1]
    assert error(run(path, x), model.predict(x, verbose=0)) < 0.1


def embedded():
    steps = [layers.Embedding(500, 128), layers.EinsumDense("abc,cd->abd", (None, 256))]
    return chain((6,), *steps, layers.Dense(256), dtype="int32")


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_model_that_keras_quantized_keeps_its_small_weights(mode, path):
    model, ids = embedded(), np.random.randint(0, 500, (3, 6), "int32")
    model.quantize(mode)
    to_onnx(model, path)
    ours, theirs = (sum(a.nbytes for a in side) for side in (stored(path), model.get_weights()))
    assert ours < 1.01 * theirs
    assert error(run(path, ids), model.predict(ids, verbose=0)) < 0.01


def test_float8_is_refused_in_words(path):
    model = chain((4,), layers.Dense(4, name="eight"))
    model.quantize("float8")
    with pytest.raises(ExportError, match=r"'eight'.*float8.*before"):
        to_onnx(model, path)
