"""Keras files that need more than `load_model`, against the models that they were saved from."""

import io
import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
import tf_keras
from tf_keras.src.layers.rnn.cudnn_gru import CuDNNGRU
from tf_keras.src.layers.rnn.cudnn_lstm import CuDNNLSTM

from exporting import normal, run
from keras_rectifiers_export import UsageError, to_onnx
from keras_rectifiers_export.loading import load_model

X = normal(5, 4)
libraries = pytest.mark.parametrize("library", [keras, tf_keras], ids=["Keras 3", "Keras 2"])


def dense(library, activation="tanh", last=2):
    layers = library.layers
    steps = [layers.Dense(4, activation), layers.Dropout(0.5), layers.Dense(4), layers.Dense(last)]
    return library.Sequential([library.Input((4,)), *steps])


def assert_loads(file, model, x=X, imports=()):
    np.testing.assert_allclose(load_model(file, imports)(x), model(x), 1e-5, 1e-6)


def edited(file, old, new, release=None):
    with h5py.File(file, "r+") as stored:
        assert old in stored.attrs["model_config"]
        stored.attrs["model_config"] = stored.attrs["model_config"].replace(old, new)
        stored.attrs["keras_version"] = release or stored.attrs["keras_version"]
    return file


@pytest.mark.parametrize(
    ("library", "weights", "description"),
    [
        (keras, "model.weights.h5", "model.json"),
        (tf_keras, "model.h5", "model.json"),
        (tf_keras, "model.weights.h5", "model.json"),
        (tf_keras, "best_epoch.hdf5", "net.json"),
    ],
)
def test_weights_beside_their_json(library, weights, description, path):
    model = dense(library)
    model.save_weights(path.with_name(weights))
    path.with_name("labels.json").write_text('["cat", "dog"]')
    with pytest.raises(UsageError, match="Put the JSON"):
        load_model(path.with_name(weights))
    path.with_name(description).write_text(model.to_json())
    assert_loads(path.with_name(description), model)
    to_onnx(load_model(path.with_name(weights)), path)
    np.testing.assert_allclose(run(path, X), model(X), atol=1e-5)


@libraries
def test_a_nested_functional_model_beside_its_json(library, tmp_path):
    x, inner = library.Input((4,)), library.Input((4,))
    block = library.Model(inner, library.layers.Dense(4)(inner))
    model = library.Model(x, dense(library)(block(x)))
    model.save_weights(tmp_path / "model.weights.h5")
    (tmp_path / "model.json").write_text(model.to_json())
    assert_loads(tmp_path / "model.weights.h5", model)


@pytest.mark.parametrize(
    "encode",
    [
        json.dumps,
        lambda text: "\ufeff" + text,
        lambda text: json.dumps(json.loads(text), indent=2) + "\r\n",
    ],
    ids=["twice", "BOM", "indented"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_json_as_people_save_it(encode, encoding, tmp_path):
    model = dense(tf_keras)
    model.save_weights(tmp_path / "m.h5")
    text = encode(model.to_json())
    (tmp_path / "m.json").write_text(
        text.lstrip("\ufeff") if encoding == "utf-16" else text, encoding
    )
    assert_loads(tmp_path / "m.h5", model)


def test_among_several_the_name_decides_and_nothing_is_guessed(tmp_path):
    models = {
        "tanh": dense(tf_keras),
        "relu": dense(tf_keras, "relu"),
        "wide": dense(tf_keras, last=3),
    }
    for name, model in models.items():
        (tmp_path / f"{name}_architecture.json").write_text(model.to_json())
    models["relu"].save_weights(tmp_path / "relu_weights.h5")
    assert_loads(tmp_path / "relu_weights.h5", models["relu"])
    models["tanh"].save_weights(tmp_path / "best.h5")
    with pytest.raises(UsageError, match=r"isn't clear.*Copy the right one to best\.json"):
        load_model(tmp_path / "best.h5")
    (tmp_path / "best.json").write_text(models["wide"].to_json())
    with pytest.raises(UsageError, match=r"don't fit the architecture in best\.json"):
        load_model(tmp_path / "best.h5")
    (tmp_path / "best.json").write_text(models["tanh"].to_json())
    assert_loads(tmp_path / "best.h5", models["tanh"])


@libraries
def test_a_json_passes_the_same_guards(library, tmp_path):
    model = library.Sequential([library.Input((4,)), library.layers.Lambda(lambda x: x + 1)])
    model.save_weights(tmp_path / "m.weights.h5")
    (tmp_path / "m.json").write_text(model.to_json())
    with pytest.raises(UsageError, match="--trust-lambdas"):
        load_model(tmp_path / "m.json")
    np.testing.assert_allclose(load_model(tmp_path / "m.json", trust_lambdas=True)(X), X + 1)


@pytest.mark.parametrize(
    "names",
    [
        "layers\\dense layers\\dense_1 layers\\dense_2",
        " ".join(f"_layer_checkpoint_dependencies/dense{n}" for n in ("", "_2", "_4")),
        " ".join(f"_layer_checkpoint_dependencies\\dense{n}" for n in ("", "_2", "_4")),
    ],
    ids=["Windows", "2.13", "2.13 on Windows"],
)
def test_a_zip_whose_weights_have_other_names(names, tmp_path):
    (model := dense(tf_keras)).save(file := tmp_path / "m.keras")
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with h5py.File(weights := io.BytesIO(members["model.weights.h5"]), "r+") as stored:
        for old, new in zip(("dense", "dense_1", "dense_2"), names.split(), strict=True):
            stored.move(f"layers/{old}", new)
        del stored["layers"]
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in (members | {"model.weights.h5": weights.getvalue()}).items():
            archive.writestr(name, data)
    assert_loads(file, model)


@pytest.mark.parametrize("name", "relu relu6 leaky_relu gelu silu softmax sigmoid tanh".split())
def test_an_activation_from_tf_nn(name, tmp_path):
    (model := dense(keras, getattr(tf.nn, name))).save(tmp_path / "m.keras")
    assert_loads(tmp_path / "m.keras", model, 4 * X)


ADDONS = {
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "rrelu": lambda x: np.where(x > 0, x, x * (1 / 8 + 1 / 3) / 2),
}


@pytest.mark.parametrize("name", ADDONS)
def test_an_activation_from_tensorflow_addons(name, path):
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Activation("selu")])
    model.save(path.with_suffix(".h5"))
    to_onnx(load_model(edited(path.with_suffix(".h5"), "selu", f"Addons>{name}")), path)
    np.testing.assert_allclose(run(path, 3 * X), ADDONS[name](3.0 * X), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("name", "release"), [("gelu", "2.2.4"), ("swish", "2.3.1"), ("mish", "2.9.0")]
)
def test_a_name_that_keras_did_not_have_yet_is_the_owners(name, release, tmp_path):
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Activation("selu")])
    model.save(tmp_path / "m.h5")
    file = edited(tmp_path / "m.h5", "selu", name, release)
    with pytest.raises(UsageError, match=f"had no {name}.*--import"):
        load_model(file)
    (own := tmp_path / f"own_{name}.py").write_text(f"def {name}(x):\n    return 7 * x\n")
    assert_loads(file, lambda x: 7 * x, imports=[str(own)])


def test_tensorflow_2_2_had_its_own_swish(tmp_path):
    (model := dense(tf_keras, "swish")).save(tmp_path / "m.h5")
    assert_loads(edited(tmp_path / "m.h5", "swish", "swish", "2.3.0-tf"), model)


def test_a_gru_from_before_reset_after(tmp_path):
    model = tf_keras.Sequential([tf_keras.Input((3, 4)), tf_keras.layers.GRU(2, reset_after=False)])
    model.save(tmp_path / "m.h5")
    assert_loads(edited(tmp_path / "m.h5", ', "reset_after": false', ""), model, normal(2, 3, 4))


def cudnn_gates(layer, x, h):
    """Each gate's two products, as cuDNN reads the layer's weights: a matrix for each, by rows."""
    kernel, recurrent, bias = layer.get_weights()
    count = len(bias) // (2 * layer.units)
    inputs = [x @ k.reshape(k.shape[::-1]).T for k in np.hsplit(kernel, count)]
    states = [h @ k.T for k in np.hsplit(recurrent, count)]
    biases = bias.reshape(2, count, -1)
    return np.stack(inputs) + biases[0][:, None], np.stack(states) + biases[1][:, None]


@pytest.mark.parametrize("kind", [CuDNNLSTM, CuDNNGRU])
def test_a_cudnn_layer(kind, path):
    model, x = tf_keras.Sequential([tf_keras.Input((3, 4)), layer := kind(2)]), normal(5, 3, 4)
    layer.bias.assign(normal(*layer.bias.shape))
    model.save(path.with_suffix(".h5"))
    to_onnx(load_model(path.with_suffix(".h5")), path)
    h = c = np.zeros((5, 2))
    for step in x.swapaxes(0, 1):
        ours, theirs = cudnn_gates(layer, step, h)
        gates = scipy.special.expit(ours + theirs)
        if kind is CuDNNLSTM:
            c = gates[1] * c + gates[0] * np.tanh(ours[2] + theirs[2])
            h = gates[3] * np.tanh(c)
        else:
            h = gates[0] * h + (1 - gates[0]) * np.tanh(ours[2] + gates[1] * theirs[2])
    np.testing.assert_allclose(run(path, x), h, atol=1e-5)
