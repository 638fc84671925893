import numpy as np
import onnx
import pytest
from keras import layers
from onnx import numpy_helper

import keras_rectifiers as kr
from exporting import chain, normal, ops_in, run, trained
from keras_rectifiers_export import ExportError, UsageError, to_onnx, verify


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


@pytest.mark.parametrize(("make", "kind"), [(classifier, "dynamic"), (images, "static")])
def test_the_file_is_small_right_and_the_same_each_time(make, kind, path):
    model = make()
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


def test_the_layer_that_hurts_stays_in_float32(path):
    steps = [layers.Dense(32, name=name) for name in ("first", "touchy", "last")]
    model = chain((32,), *steps)
    # One huge channel, which the next layer ignores, leaves no steps for the others.
    steps[0].bias.assign(np.eye(32)[0] * 3000)
    steps[1].kernel.assign(steps[1].kernel.numpy() * (1 - np.eye(32)[:, :1]))
    x = normal(100, 32)
    report = to_onnx(model, path, x, dtype="int8")
    assert report.float32_layers == ["touchy"] and "touchy" in str(report)
    assert ops_in(path)["MatMulInteger"] == 2 and error(run(path, x), model.predict(x)) < 0.1


def test_it_is_judged_on_rows_that_it_did_not_calibrate_on(path):
    x = normal(40, 9, 9, 3)
    x[1::2] *= 50
    with pytest.raises(ExportError, match="rtol"):
        to_onnx(chain((9, 9, 3), layers.Conv2D(8, 3)), path, x, dtype="int8")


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
