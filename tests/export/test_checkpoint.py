import keras
import numpy as np
import pytest
from keras import layers

from exporting import chain, normal, run
from keras_rectifiers_export import OnnxCheckpoint, UsageError

X = normal(32, 4)
Y = (X[:, :1] > 0).astype("float32")


def fit(*callbacks, epochs=4):
    model = chain((4,), layers.Dense(1, "sigmoid"))
    model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy", metrics=["accuracy"])
    # The validation labels are the opposite ones, so each epoch is worse there.
    options = {"batch_size": 8, "epochs": epochs, "validation_data": (X, 1 - Y), "verbose": 0}
    return model, model.fit(X, Y, callbacks=list(callbacks), **options).history


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_best_only": True},
        {"save_best_only": True, "monitor": "accuracy"},
        {"save_best_only": True, "mode": "max", "initial_value_threshold": 1.0},
        {"save_freq": 6},
    ],
    ids=str,
)
def test_it_saves_when_model_checkpoint_does(options, tmp_path):
    stem = str(tmp_path / "runs" / "{epoch:02d}-{loss:.2f}")
    theirs = keras.callbacks.ModelCheckpoint(f"{stem}.keras", **options)
    fit(theirs, OnnxCheckpoint(f"{stem}.onnx", sample=X, **options))
    saved = sorted(tmp_path.glob("runs/*.keras"))
    assert saved and sorted(tmp_path.glob("runs/*.onnx")) == [p.with_suffix(".onnx") for p in saved]
    for file in saved:
        expected = keras.saving.load_model(file)(X)
        np.testing.assert_allclose(run(file.with_suffix(".onnx"), X), expected, atol=1e-6)


def test_a_failed_export_loses_neither_the_file_nor_the_run(path):
    def diverge(epoch, logs):
        if epoch == 1:
            spoil.model.set_weights([w * np.nan for w in spoil.model.get_weights()])

    spoil = keras.callbacks.LambdaCallback(on_epoch_begin=diverge)
    with pytest.warns(UserWarning, match=r"Epoch \d wasn't exported.*NaN"):
        _, history = fit(spoil, OnnxCheckpoint(path), epochs=3)
    assert len(history["loss"]) == 3 and np.isfinite(run(path, X)).all()


def test_training_goes_as_it_would_without(path):
    histories = []
    for callbacks in ([], [OnnxCheckpoint(path)]):
        keras.utils.set_random_seed(1)
        histories.append(fit(*callbacks)[1])
    assert histories[0] == histories[1]


@pytest.mark.parametrize(
    "options", [{"mode": "best"}, {"save_freq": 0}, {"opset": 3}, {"sample": iter([X])}]
)
def test_bad_options_fail_before_training(options, path):
    with pytest.raises(UsageError, match=next(iter(options))):
        OnnxCheckpoint(path, **options)
