"""Keras 3's files and SavedModels, as people have them."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from exporting import chain, normal, run, texts, trained
from keras_rectifiers_export import UsageError, to_onnx, to_saved_model, verify
from keras_rectifiers_export.loading import load_model

X = normal(3, 5, 2)


def rewritten(file, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["config.json"] = change(members["config.json"].decode())
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def as_keras_3_4_wrote_it(config):
    return config.replace('"Orthogonal"', '"OrthogonalInitializer"')


@pytest.mark.parametrize("form", ["zip", "folder", "h5", "renamed zip", "renamed h5"])
def test_a_file_of_early_keras_3(form, tmp_path):
    model = trained(chain((5, 2), layers.LSTM(3), layers.Dense(2, "hard_sigmoid")))
    model.save(file := tmp_path / ("m.h5" if "h5" in form else "m.keras"))
    if "h5" in form:
        with h5py.File(file, "r+") as stored:
            stored.attrs["model_config"] = as_keras_3_4_wrote_it(stored.attrs["model_config"])
    else:
        rewritten(file, as_keras_3_4_wrote_it)
    if form == "folder":
        zipfile.ZipFile(file).extractall(file := tmp_path / "m")
    file = file.rename(tmp_path / "m.bin") if "renamed" in form else file
    before = None if file.is_dir() else file.read_bytes()
    np.testing.assert_array_equal(load_model(file)(X), model(X))
    assert file.is_dir() or file.read_bytes() == before


def test_settings_that_early_releases_stored(tmp_path):
    def as_stored(text):
        config = json.loads(text)
        _, rotation, shear = (layer["config"] for layer in config["config"]["layers"])
        rotation["value_range"], shear["x_factor"] = [0, 255], [-0.3, 0.3]
        return json.dumps(config)

    chain((4, 4, 3), layers.RandomRotation(0.1), layers.RandomShear(0.3)).save(tmp_path / "m.keras")
    rewritten(tmp_path / "m.keras", as_stored)
    images = normal(2, 4, 4, 3)
    np.testing.assert_array_equal(load_model(tmp_path / "m.keras").predict(images), images)


def test_each_file_that_cannot_be_loaded_gets_its_own_reason(tmp_path):
    model = chain((3,), layers.Dense(2))
    for name in ("unknown.keras", "flipped.keras", "whole.h5"):
        model.save(tmp_path / name)
    model.save_weights(tmp_path / "m.weights.h5")
    chain((3,), layers.Lambda(lambda x: x + 1)).save(tmp_path / "lambda.keras")
    rewritten(
        tmp_path / "unknown.keras", lambda text: text.replace('"units"', '"sides": 1, "units"')
    )
    data = (tmp_path / "flipped.keras").read_bytes()
    (tmp_path / "flipped.keras").write_bytes(data.replace(b"\x89HDF", b"\x89HDX"))
    (tmp_path / "cut.keras").write_bytes(data[:500])
    (tmp_path / "cut.h5").write_bytes((tmp_path / "whole.h5").read_bytes()[:2000])
    (tmp_path / "junk.h5").write_bytes(b"junk")
    (tmp_path / "pointer.h5").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, message in [
        ("missing.keras", "no file"),
        ("cut.keras", "truncated"),
        ("cut.h5", "truncated"),
        ("flipped.keras", "it is damaged"),
        ("junk.h5", "isn't a whole Keras model"),
        (".", "isn't a whole Keras model"),
        ("m.weights.h5", "weights only"),
        ("pointer.h5", "git lfs pull"),
        ("lambda.keras", "would run code.*--trust-lambdas"),
        ("unknown.keras", "^(?!.*damaged).*can't read what Keras 3.* wrote.*sides"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_model(tmp_path / name)
    assert load_model(tmp_path / "lambda.keras", trust_lambdas=True)(np.ones((1, 3)))[0, 0] == 2
    with pytest.raises(UsageError, match="Can't import no_such_module"):
        load_model(tmp_path / "cut.keras", ["no_such_module"])


def test_a_saved_model_is_a_source(path, tmp_path):
    model = trained(chain((None, 2), layers.GRU(3), layers.Dense(2, "gelu")))
    model(X)
    model.export(str(tmp_path / "saved"), verbose=False)
    assert str(to_onnx(tmp_path / "saved", path).inputs[0]) == "x [batch, length, 2] float32"
    np.testing.assert_allclose(run(path, X), model(X), atol=1e-5)
    assert verify(load_model(tmp_path / "saved"), path, X).passed
    to_onnx(trained(chain((None, 2), layers.GRU(3), layers.Dense(2))), path)
    assert not verify(tmp_path / "saved", path).passed


def test_a_saved_model_with_a_table_and_two_inputs(path, tmp_path):
    city, age = keras.Input((1,), dtype="string", name="city"), keras.Input((1,), name="age")
    code = layers.StringLookup(vocabulary=["Oslo", "Lima"], output_mode="one_hot")(city)
    to_saved_model(keras.Model({"city": city, "age": age}, code * age), tmp_path / "saved")
    to_onnx(tmp_path / "saved", path)
    np.testing.assert_array_equal(run(path, np.float32([[3]]), texts(["Lima"])), [[0, 0, 3]])


def saved(function, folder, **held):
    module = tf.Module()
    module.held = held
    module.serve = tf.function(function, [tf.TensorSpec((None, 2))], autograph=False)
    tf.saved_model.save(module, str(folder), module.serve)
    return folder


def test_a_saved_model_that_counts_takes_its_count(path, tmp_path):
    count = tf.Variable(0.0)
    to_onnx(saved(lambda x: x + count.assign_add(1), tmp_path / "saved", count=count), path)
    y, count = run(path, np.float32([[0, 10]]), np.array(4, "float32"))
    assert (y.tolist(), count) == ([[5, 15]], 5)


EFFECTS = {
    "WriteFile": lambda name: tf.io.write_file(name, "x"),
    "SaveV2": lambda name: tf.raw_ops.SaveV2(
        prefix=name, tensor_names=["x"], shape_and_slices=[""], tensors=[1.0]
    ),
    "PrintV2": lambda name: tf.print("x", output_stream=f"file://{name}"),
    "ReadFile": lambda name: tf.print(tf.io.read_file(name)),
    "PyFunc": lambda name: tf.numpy_function(lambda: open(name, "w").close(), [], []),
}


@pytest.mark.parametrize("op", EFFECTS)
@pytest.mark.parametrize("is_in_a_branch", [False, True])
def test_a_saved_model_that_reaches_outside_never_runs(op, is_in_a_branch, path, tmp_path):
    def effect(x):
        EFFECTS[op](str(tmp_path / "ran"))
        return x + 1

    def serve(x):
        return (
            tf.cond(tf.size(x) > 0, lambda: effect(x), lambda: x) if is_in_a_branch else effect(x)
        )

    folder = saved(serve, tmp_path / "saved")
    for action in (
        lambda: to_onnx(folder, path),
        lambda: verify(chain((2,), layers.ReLU()), folder),
    ):
        with pytest.raises(UsageError, match=f"wasn't loaded, since its op {op}"):
            action()
    assert [entry.name for entry in tmp_path.iterdir()] == ["saved"]


def test_nor_one_that_does_so_as_it_loads(tmp_path):
    class Resource(tf.saved_model.experimental.TrackableResource):
        def _create_resource(self):
            return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[])

        def _initialize(self):
            return tf.io.write_file(str(tmp_path / "ran"), "x")

    with pytest.raises(UsageError, match="WriteFile"):
        load_model(saved(lambda x: x + 1, tmp_path / "saved", resource=Resource()))
    assert not (tmp_path / "ran").exists()
