"""Keras 2's .h5 files predict what they did there. fixtures/keras2/make.py wrote them."""

import json
import shutil
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from exporting import chain, run
from keras_rectifiers_export import UsageError, to_onnx
from keras_rectifiers_export.capture.load import load_model

FILES = Path(__file__).parents[1] / "fixtures" / "keras2"


@pytest.mark.parametrize(
    "name", ["activations", "convolutions", "recurrent", "conv_lstm", "wired", "masks"]
)
def test_the_file_gives_the_predictions_of_keras_2(name, path):
    answers = np.load(FILES / f"{name}.npz")
    to_onnx(load_model(FILES / f"{name}.h5", []), path)
    np.testing.assert_allclose(run(path, answers["x"]), answers["y"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "reason"), [("time_major", "time_major=True"), ("lambda", "Lambda")]
)
def test_what_cannot_be_read_is_refused_as_keras_2(name, reason):
    with pytest.raises(UsageError, match=f"Keras 2 file.*{reason}.*load_weights"):
        load_model(FILES / f"{name}.h5", [])


def test_the_advice_works():
    model = chain((3,), layers.Dense(2), layers.Lambda(lambda x: x + 1))
    model.load_weights(FILES / "lambda.h5")
    answers = np.load(FILES / "lambda.npz")
    np.testing.assert_allclose(model(answers["x"]), answers["y"], atol=1e-5)


def test_a_file_cannot_name_just_any_function(tmp_path):
    shutil.copy(FILES / "wired.h5", tmp_path)
    with h5py.File(tmp_path / "wired.h5", "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace(
            '"nn.relu"', '"io.read_file"'
        )
    with pytest.raises(UsageError, match=r"tf\.io\.read_file"):
        load_model(tmp_path / "wired.h5", [])


def test_keras_2_in_the_newer_format_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "old.keras", "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
    with pytest.raises(UsageError, match=r"Keras 2.*as an \.h5"):
        load_model(tmp_path / "old.keras", [])


def test_an_h5_file_of_keras_3_keeps_the_new_meaning(tmp_path):
    chain((1,), layers.Activation("hard_sigmoid")).save(tmp_path / "new.h5")
    assert load_model(tmp_path / "new.h5", [])(keras.ops.ones((1, 1))).numpy() == pytest.approx(
        4 / 6
    )
