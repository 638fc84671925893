"""Keras 2's models predict what they did there. fixtures/keras2/make.py wrote the files."""

import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

from exporting import normal, ops_in, run, texts
from keras_rectifiers_export import UsageError, to_onnx, to_saved_model, verify
from keras_rectifiers_export.loading import load_model
from zoo import token_ids

FILES = Path(__file__).parents[1] / "fixtures" / "keras2"
NAMES = "activations convolutions recurrent conv_lstm wired masks time_major lambda"


@pytest.fixture(autouse=True)
def seeded_too():
    tf_keras.utils.set_random_seed(0)


def stack(shape, *steps, dtype="float32"):
    return shaken(tf_keras.Sequential([tf_keras.Input(shape, dtype=dtype, name="x"), *steps]))


def shaken(model):
    for weight in model.trainable_weights:
        weight.assign_add(np.random.uniform(0, 0.2, weight.shape))
    return model


def assert_predicts(path, model, x):
    got, want = run(path, x), model.predict_on_batch(x)
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", NAMES.split())
def test_the_file_gives_the_predictions_of_keras_2(name, path):
    answers = np.load(FILES / f"{name}.npz")
    to_onnx(load_model(FILES / f"{name}.h5", trust_lambdas=name == "lambda"), path)
    np.testing.assert_allclose(run(path, answers["x"]), answers["y"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("saved_as", ["m.keras", "m.h5"])
@pytest.mark.parametrize("renamed", ["model.keras", "model.h5", "model.bin"])
def test_either_format_under_any_suffix(saved_as, renamed, tmp_path):
    model = stack((3,), layers.Dense(2, "hard_sigmoid"))
    model.compile("adam", "mse")
    model.save(tmp_path / saved_as)
    (tmp_path / saved_as).rename(tmp_path / renamed).chmod(0o400)
    np.testing.assert_array_equal(load_model(tmp_path / renamed)(normal(4, 3)), model(normal(4, 3)))


RECURRENT = {
    "LSTM": lambda: layers.LSTM(3, return_sequences=True, go_backwards=True),
    "GRU": lambda: layers.GRU(3, recurrent_activation="hard_sigmoid", reset_after=False),
    "RNN": lambda: layers.SimpleRNN(3, "relu", return_sequences=True),
    "LSTM both ways": lambda: layers.Bidirectional(layers.LSTM(3, return_sequences=True), "sum"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_become_native_ops(name, path):
    model = stack(
        (None,), layers.Embedding(50, 4, mask_zero=True), RECURRENT[name](), dtype="int32"
    )
    to_onnx(model, path)
    assert ops_in(path)[name.split()[0]] == 1 and "Loop" not in ops_in(path)
    assert_predicts(path, model, np.int32([[0, 3, 0, 9, 0], [0] * 5, [1, 2, 3, 4, 5]]))


def test_state_that_is_passed_on_and_steps_that_come_first(path):
    x = tf_keras.Input((None, 3))
    steps = tf.transpose(x, [1, 0, 2])
    _, *state = layers.Bidirectional(layers.LSTM(2, return_state=True))(x)
    both = layers.Bidirectional(layers.LSTM(2, return_sequences=True, time_major=True))
    model = shaken(tf_keras.Model(x, tf.transpose(both(steps, initial_state=state), [1, 0, 2])))
    to_onnx(model, path)
    assert ops_in(path)["LSTM"] == 2
    assert_predicts(path, model, normal(4, 7, 3))


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_lookups_and_buckets(suffix, path):
    city, age = tf_keras.Input((1,), dtype="string"), tf_keras.Input((1,))
    known = layers.StringLookup(vocabulary=["Oslo", "Lima"], output_mode="one_hot")(city)
    bucket = layers.CategoryEncoding(3)(layers.Discretization([0.0, 1.0])(age))
    model = tf_keras.Model([city, age], layers.Concatenate()([known, bucket]))
    model.save(path.with_suffix(suffix))
    to_onnx(load_model(path.with_suffix(suffix)), path)
    got = run(path, texts(["Lima"], ["Pune"]), np.float32([[1], [-1]]))
    np.testing.assert_array_equal(got, [[0, 0, 1, 0, 0, 1], [1, 0, 0, 1, 0, 0]])


def test_sentences(path):
    words = layers.TextVectorization(vocabulary=["good", "bad"])
    steps = [words, layers.Embedding(4, 2, mask_zero=True), layers.GlobalAveragePooling1D()]
    model = stack((), *steps, dtype="string")
    to_onnx(model, path)
    assert_predicts(path, model, texts("Good, not BAD!", "what"))


def test_a_subclassed_model_whose_python_autograph_converts(path):
    class Net(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.norm = layers.Dense(4), layers.LayerNormalization()

        def call(self, x):
            y = self.norm(self.dense(x))
            if tf.reduce_sum(x) > 0:
                y = -y
            return y

    model = Net()
    model(normal(2, 3))
    assert to_onnx(model, path, normal(8, 3)).layers_checked == 2
    assert_predicts(path, model, np.abs(normal(2, 3)))
    assert_predicts(path, model, -np.abs(normal(2, 3)))
    assert to_saved_model(model, path.with_name("saved"), normal(8, 3)).passed
    model.dense.bias.assign_add([0.1, 0, 0, 0])
    assert not verify(model, path, normal(8, 3)).passed


def test_augmentation_and_mixed_precision(path):
    steps = [layers.RandomCrop(4, 4), layers.RandomFlip(), layers.BatchNormalization()]
    model = stack((8, 8, 2), *steps, layers.Conv2D(2, 2, dilation_rate=2, dtype="mixed_float16"))
    assert 0 < to_onnx(model, path).distance_from_original < 0.01
    assert model.layers[-1].compute_dtype == "float16"


def test_state_goes_in_and_out(path):
    rnn = layers.LSTM(2, stateful=True, batch_input_shape=(2, 3, 1), name="memory")
    model, x, state = tf_keras.Sequential([rnn]), normal(2, 3, 1), np.zeros((2, 2, 2), "float32")
    to_onnx(model, path)
    for _ in range(2):
        y, *state = run(path, x, *state)
        np.testing.assert_allclose(y, model.predict_on_batch(x), atol=1e-6)


def test_attention_of_keras_2_9_ignores_masks_as_it_did(path):
    def attend(mask_zero):
        ids = tf_keras.Input((6,), dtype="int32")
        x = layers.Embedding(50, 4, mask_zero=mask_zero)(ids)
        y = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 2)(x, x))
        return shaken(tf_keras.Model(ids, y))

    masked, plain = attend(True), attend(False)
    plain.set_weights(masked.get_weights())
    masked.save(file := path.with_suffix(".h5"))
    to_onnx(load_model(file), path)
    assert_predicts(path, masked, token_ids(5, 6))
    with h5py.File(file, "r+") as stored:
        stored.attrs["keras_version"] = "2.9.0"
    to_onnx(load_model(file), path)
    assert_predicts(path, plain, token_ids(5, 6))


def edited(name, folder, old, new):
    with h5py.File(shutil.copy(FILES / name, folder), "r+") as file:
        assert old in file.attrs["model_config"]
        file.attrs["model_config"] = file.attrs["model_config"].replace(old, new)
    return folder / name


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_a_lambda_runs_only_if_it_is_trusted(suffix, tmp_path):
    witness = tmp_path / "ran"
    function = eval(f"lambda x: (open({str(witness)!r}, 'w').close(), x)[1]")
    stack((3,), layers.Lambda(function)).save(tmp_path / f"m{suffix}")
    witness.unlink()
    with pytest.raises(UsageError, match="--trust-lambdas"):
        load_model(tmp_path / f"m{suffix}")
    assert not witness.exists()
    load_model(tmp_path / f"m{suffix}", trust_lambdas=True)
    assert witness.exists()


@pytest.mark.parametrize(
    "function",
    ["io.read_file", "compat.v1.write_file", "io.gfile.remove", "numpy_function", "print"],
)
def test_a_file_cannot_name_just_any_function(function, tmp_path):
    with pytest.raises(UsageError, match=f"would call tf.{function}"):
        load_model(edited("wired.h5", tmp_path, '"nn.relu"', f'"{function}"'))


def test_nor_import_a_module(tmp_path, monkeypatch):
    (tmp_path / "beside_the_model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    config = {"module": "beside_the_model", "class_name": "Net", "config": {}}
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
        archive.writestr("config.json", json.dumps(config))
    with pytest.raises(UsageError, match=r"'Net'.*--import"):
        load_model(tmp_path / "m.keras")
    assert not (tmp_path / "ran").exists()


def test_nor_read_another_file(tmp_path):
    (tmp_path / "words.txt").write_text("private\n")
    lookup = layers.StringLookup(vocabulary=str(tmp_path / "words.txt"))
    stack((1,), lookup, dtype="string").save(tmp_path / "m.keras")
    with pytest.raises(UsageError, match="would read the file"):
        load_model(tmp_path / "m.keras")
    with h5py.File(shutil.copy(FILES / "wired.h5", tmp_path), "r+") as file:
        file["model_weights/more"] = h5py.ExternalLink("other.h5", "/")
    with pytest.raises(UsageError, match="from another file"):
        load_model(tmp_path / "wired.h5")
