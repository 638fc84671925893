"""What is refused, and that a refusal or a success disturbs nothing."""

import logging
import os
import random
import stat

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_rectifiers as kr
from backends import OLD_KERAS, run_python
from exporting import chain, cnn, mlp, normal
from keras_rectifiers_export import ExportError, UsageError, progress, to_onnx, to_saved_model
from keras_rectifiers_export.check import Check


def always_training(layer):
    if OLD_KERAS:
        pytest.skip("Keras 3.15 overrides this flag at inference, so the model isn't random")
    inputs = keras.Input((4, 3))
    return keras.Model(inputs, layers.Dense(2)(layer(inputs, training=True)))


@pytest.mark.parametrize("export", [to_onnx, to_saved_model])
@pytest.mark.parametrize(
    "make",
    [
        lambda: always_training(layers.Dropout(0.5, name="culprit")),
        lambda: always_training(kr.RReLU(name="culprit")),
        lambda: always_training(layers.LSTM(2, dropout=0.5, name="culprit")),
        lambda: chain((3,), layers.Lambda(lambda x: x + keras.random.normal((3,)), name="culprit")),
    ],
)
def test_randomness_is_refused_by_layer_name(make, export, path):
    with pytest.raises(ExportError, match=r"random at inference: the layer 'culprit"):
        export(make(), path)
    assert not os.listdir(path.parent)


def test_randomness_in_a_subclassed_model(path):
    class MonteCarlo(keras.Model):
        def __init__(self):
            super().__init__()
            self.drop = layers.Dropout(0.5, name="culprit")

        def call(self, x):
            return self.drop(x, training=True)

    model = MonteCarlo()
    model(normal(2, 3))
    with pytest.raises(ExportError, match="random at inference: the layer 'culprit'"):
        to_onnx(model, path, normal(2, 3))


def test_a_stateful_rnn_is_refused(path):
    steps = [keras.Input((4, 3), batch_size=2), layers.GRU(2, stateful=True, name="memory")]
    with pytest.raises(ExportError, match="'memory' carries state"):
        to_onnx(keras.Sequential(steps), path)


def test_an_unsupported_op_names_its_layer(path):
    inner = keras.Sequential([layers.Lambda(tf.math.digamma, name="odd")], name="inner")
    with pytest.raises(ExportError, match="op Digamma in the layer 'inner/odd'"):
        to_onnx(chain((3,), layers.Dense(3), inner, layers.Dense(2)), path)


def test_a_lookup_table_goes_to_a_saved_model_only(path):
    lookup = layers.StringLookup(vocabulary=["a", "b"], name="words")
    model = chain((2,), lookup, layers.Embedding(3, 2), dtype="string")
    sample = np.array([["a", "c"], ["b", "a"]])
    with pytest.raises(ExportError, match=r"'words'.*to_saved_model"):
        to_onnx(model, path, sample)
    assert to_saved_model(model, path.parent / "saved", sample).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset": 16}, "from 17 to 28"),
        ({"opset": 29}, "from 17 to 28"),
        ({"optimize_for": "gpu"}, "'cpu' or 'portable'"),
        ({"dtype": "int8"}, "dtype='int8'"),
        ({"rtol": float("nan")}, "rtol=nan"),
        ({"input_signature": "x"}, "keras.InputSpec"),
    ],
)
def test_bad_options(options, message, path):
    with pytest.raises(UsageError, match=message):
        to_onnx(mlp(kr.ReLU()), path, **options)


def test_things_that_are_not_built_models(path):
    with pytest.raises(UsageError, match="isn't built"):
        to_onnx(keras.Sequential([layers.Dense(2)]), path, normal(2, 3))
    with pytest.raises(UsageError, match="load_model"):
        to_onnx("model.keras", path)


def test_weights_over_two_gigabytes_are_refused_before_any_work(path):
    with keras.StatelessScope(initialize_variables=False):  # Shapes without the memory.
        model = chain((2**15,), layers.Dense(2**14))
    keras.backend.clear_session()
    with pytest.raises(ExportError, match=r"2\.00 GiB.*to_saved_model"):
        to_onnx(model, path)


def files_under(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("export", [to_onnx, to_saved_model])
def test_an_interrupted_export_leaves_the_old_one(export, path, monkeypatch):
    export(mlp(kr.ReLU()), path)
    before = files_under(path.parent)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Check, "run", interrupt)
        export(mlp(kr.ELU()), path)
    assert files_under(path.parent) == before and os.listdir(path.parent) == [path.name]
    export(mlp(kr.ELU()), path)
    assert files_under(path.parent) != before and os.listdir(path.parent) == [path.name]


def test_a_failed_check_leaves_the_old_file(path):
    path.write_text("old")
    with pytest.raises(ExportError, match="wasn't written") as caught:
        to_onnx(mlp(kr.Softplus()), path, rtol=0, atol=0)
    assert path.read_text() == "old" and not caught.value.report.passed


def test_a_private_file_stays_private(path):
    path.touch(0o600)
    to_onnx(mlp(kr.ReLU()), path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_other_peoples_files_are_never_replaced(tmp_path):
    model = mlp(kr.ReLU())
    to_saved_model(model, tmp_path / "saved")
    model.save(tmp_path / "model.keras")
    (tmp_path / "saved" / "notes.txt").write_text("mine")
    before = files_under(tmp_path)
    for export, target, message in [
        (to_saved_model, tmp_path, "isn't a SavedModel"),
        (to_saved_model, tmp_path / "saved", "would delete notes.txt"),
        (to_saved_model, tmp_path / "model.keras", "is a file"),
        (to_onnx, tmp_path / "saved", "is a folder"),
        (to_onnx, tmp_path / "model.keras", "named like a model"),
        (to_onnx, tmp_path / "missing" / "model.onnx", "Can't write"),
    ]:
        with pytest.raises(UsageError, match=message):
            export(model, target)
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("export", [to_onnx, to_saved_model])
def test_the_model_and_the_random_state_stay_as_they_were(export, path):
    inputs = keras.Input((3,))
    x = layers.Dropout(0.5)(kr.RReLU(dtype="mixed_float16")(inputs))
    model = keras.Model(inputs, layers.BatchNormalization()(x, training=True))

    def state():
        return (
            [variable.numpy().tolist() for variable in model.variables],
            [(layer.dtype_policy, "call" in vars(layer)) for layer in model.layers],
            model.get_config(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            [logging.getLogger(name).level for name in (None, "tf2onnx", "tensorflow")],
        )

    before = state()
    export(model, path)
    assert state() == before


EXPORT_AFRESH = """
import logging, sys, keras
from keras_rectifiers_export import to_onnx
before = list(logging.root.handlers)
wide = [keras.Input((2, 2), dtype="float64"), keras.layers.SimpleRNN(2, dtype="float64")]
to_onnx(keras.Sequential(wide), sys.argv[2])
to_onnx(keras.saving.load_model(sys.argv[1]), sys.argv[2])
assert logging.root.handlers == before
"""


def test_another_process_writes_the_same_bytes_and_keeps_its_logging(path, tmp_path):
    model = cnn(kr.Mish())
    model.add(layers.Reshape((8, 32)))
    model.add(layers.Bidirectional(layers.GRU(2, kr.GELU())))
    model.save(tmp_path / "model.keras")
    to_onnx(model, path)
    run_python("-c", EXPORT_AFRESH, tmp_path / "model.keras", tmp_path / "again.onnx")
    assert path.read_bytes() == (tmp_path / "again.onnx").read_bytes()


def test_only_long_exports_show_their_stages(path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    to_onnx(mlp(kr.ReLU()), path)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    to_onnx(mlp(kr.ReLU()), path)
    assert "checking the file in onnxruntime" in capsys.readouterr().err
    to_onnx(mlp(kr.ReLU()), path, progress=False)
    assert capsys.readouterr() == ("", "")
