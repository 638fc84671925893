"""A file's code doesn't run, and it reads no other file. Each case would only make a marker."""

import io
import json
import os
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf import saved_model_pb2

from exporting import Step, chain, normal, run, texts
from keras_rectifiers_export import UsageError, to_onnx, to_saved_model
from keras_rectifiers_export.loading import load_model, safe_ops

v1 = tf.compat.v1


@pytest.fixture
def marker(tmp_path):
    yield (file := tmp_path / "marker")
    assert not file.exists()


def rezipped(file, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members["config.json"])
    change(config, members)
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in (members | {"config.json": json.dumps(config)}).items():
            archive.writestr(name, data)
    return file


def function(module, name, registered=None):
    entry = {"module": module, "class_name": "function", "config": name}
    return entry | {"registered_name": registered or name}


def calling(entry, code):
    """A change that makes a Keras 2 model's Lambda call that function on `code`."""

    def change(config, members):
        layer = config["config"]["layers"][1]
        layer["config"].update(function=entry, function_type="function")
        layer["inbound_nodes"] = [[["_CONSTANT_VALUE", -1, code, {}]]]

    return change


def with_a_lambda():
    x = tf_keras.Input((2,))
    return tf_keras.Model(x, tf_keras.layers.Lambda(lambda v: v)(x))


@pytest.mark.parametrize(
    "entry",
    [
        function("builtins", "exec"),
        function("builtins", "relu", registered="exec"),
        function("keras.models", "load_model"),
        function("keras.activations", "deserialize"),
        {"module": "builtins", "class_name": "exec", "config": {}, "registered_name": None},
        {"module": "keras.layers", "class_name": "None", "config": {}, "registered_name": "exec"},
    ],
    ids=lambda entry: f"{entry['config'] or entry['class_name']} in {entry['module']}",
)
@pytest.mark.parametrize("form", ["zip", "json"])
def test_a_keras_2_file_calls_only_known_functions(form, entry, marker, tmp_path):
    model, change = with_a_lambda(), calling(entry, f"open({str(marker)!r}, 'w').close()")
    if form == "zip":
        model.save(file := tmp_path / "m.keras")
        rezipped(file, change)
    else:
        model.save_weights(file := tmp_path / "m.h5")
        change(config := json.loads(model.to_json()), {})
        file.with_suffix(".json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="Can't load"):
        load_model(file)


def test_how_an_inner_model_was_compiled_is_not_read(marker, tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    inner = tf_keras.Sequential([tf_keras.Input((2,)), tf_keras.layers.Dense(2)])
    tf_keras.Sequential([tf_keras.Input((2,)), inner]).save(tmp_path / "m.keras")

    def change(config, members):
        config["config"]["layers"][1]["compile_config"] = {"loss": function("beside", "loss")}

    loaded = load_model(rezipped(tmp_path / "m.keras", change))
    np.testing.assert_array_equal(loaded(normal(3, 2)), inner(normal(3, 2)))


def test_pickled_weights_are_not_loaded(marker, tmp_path):
    class Marks:
        def __reduce__(self):
            return open, (str(marker), "w")

    def change(config, members):
        names = ("__root__", "layers/dense")
        np.savez(data := io.BytesIO(), **dict.fromkeys(names, np.array(Marks(), object)))
        del members["model.weights.h5"]
        members["model.weights.npz"] = data.getvalue()

    tf_keras.Sequential([tf_keras.Input((2,)), tf_keras.layers.Dense(2)]).save(tmp_path / "m.keras")
    with pytest.raises(UsageError, match="Can't load"):
        load_model(rezipped(tmp_path / "m.keras", change))


@pytest.mark.parametrize(
    "entry",
    [
        function("keras.utils", "set_random_seed"),
        {"module": "keras.utils", "class_name": "save_img", "config": {}},
    ],
)
def test_a_keras_3_file_names_only_functions_that_compute(entry, tmp_path):
    def loaded_with(entry):
        def change(config, members):
            config["config"]["layers"][1]["config"]["function"] = entry

        chain((2,), keras.layers.Lambda(keras.activations.relu)).save(tmp_path / "m.keras")
        return load_model(rezipped(tmp_path / "m.keras", change))

    absolute = loaded_with(function("keras.ops", "abs"))
    np.testing.assert_array_equal(absolute(-np.ones((1, 2))), [[1, 1]])
    with pytest.raises(UsageError, match="custom layer or function"):
        loaded_with(entry)


def saved_graph(folder, build, **options):
    """`build` makes the outputs from a placeholder."""
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 2))
        outputs = build(x)
        session.run(v1.global_variables_initializer())
        signature = v1.saved_model.predict_signature_def({"x": x}, outputs)
        builder = v1.saved_model.Builder(str(folder))
        given = {key: make() for key, make in options.items()}
        builder.add_meta_graph_and_variables(
            session, ["serve"], {"serving_default": signature}, **given
        )
        builder.save()
    return folder


@pytest.mark.parametrize("convert", [tf.sparse.from_dense, tf.RaggedTensor.from_tensor])
def test_nothing_hides_behind_a_sparse_or_ragged_output(convert, marker, path):
    def build(x):
        with tf.control_dependencies([tf.io.write_file(str(marker), "")]):
            return {"y": 2 * x, "z": convert(x + 1)}

    with pytest.raises(UsageError, match="WriteFile"):
        to_onnx(saved_graph(path.with_name("saved"), build), path)


def test_nor_in_what_runs_at_load(marker, path):
    def write():
        return tf.io.write_file(str(marker), "")

    def with_a_local_variable(x):
        variable = v1.Variable(0.0, collections=[v1.GraphKeys.LOCAL_VARIABLES], use_resource=False)
        variable._initializer_op = write()
        return {"y": 2 * x}

    folders = [
        saved_graph(path.with_name("main"), lambda x: {"y": 2 * x}, main_op=write),
        saved_graph(path.with_name("local"), with_a_local_variable),
    ]
    for folder in folders:
        with pytest.raises(UsageError, match="WriteFile"):
            load_model(folder)


def test_a_checkpoint_elsewhere_is_not_read(path):
    private = tf.train.Checkpoint(secret=tf.Variable(7.0)).write(str(path.with_name("private")))

    def build(x):
        name = "secret/.ATTRIBUTES/VARIABLE_VALUE"
        settings = {"tensor_names": [name], "shape_and_slices": [""], "dtypes": [tf.float32]}
        return {"y": x + tf.raw_ops.RestoreV2(prefix=private, **settings)[0]}

    with pytest.raises(UsageError, match="reads a file that isn't one of its own"):
        to_onnx(saved_graph(path.with_name("saved"), build), path)


def with_a_vocabulary(folder, words):
    module = tf.Module()
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        str(words), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    module.table = tf.lookup.StaticHashTable(lines, -1)
    module.serve = tf.function(module.table.lookup, [tf.TensorSpec([None], tf.string, name="x")])
    tf.saved_model.save(module, str(folder), module.serve)
    return folder


def test_a_vocabulary_is_read_from_the_folder_alone(path):
    (words := path.with_name("words.txt")).write_text("a\nb\n")
    folder = with_a_vocabulary(path.with_name("saved"), words)
    to_onnx(folder, path)
    assert run(path, texts("b", "c")).tolist() == [1, -1]

    (folder / "assets" / "words.txt").unlink()
    (folder / "assets" / "words.txt").symlink_to(words)
    with pytest.raises(UsageError, match="a link out of its folder"):
        load_model(folder)

    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    saved.meta_graphs[0].asset_file_def[0].filename = os.fspath(words)
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    with pytest.raises(UsageError, match="from outside its folder"):
        load_model(folder)


def test_nor_by_a_name_in_the_graph(path):
    (words := path.with_name("words.txt")).write_text("a\nb\n")

    def read():
        table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
        settings = {"filename": str(words), "key_index": -2, "value_index": -1}
        return tf.raw_ops.InitializeTableFromTextFileV2(table_handle=table, **settings)

    with pytest.raises(UsageError, match="reads a file that isn't one of its own"):
        load_model(saved_graph(path.with_name("saved"), lambda x: {"y": 2 * x}, main_op=read))


@pytest.mark.parametrize(
    "op",
    "Abort DebugIdentityV2 EagerPyFunc ImmutableConst LoadAndRemapMatrix MatchingFiles PyFunc "
    "ReadFile RecordInput RemoteCall RestoreV2 SaveV2 TextLineDataset WriteSummary Unheard".split(),
)
def test_an_op_with_effects_is_not_known_to_be_safe(op):
    assert not safe_ops.only_computes(op)


def test_a_harmless_check_of_the_numbers_passes(path):
    model = chain((3,), Step(lambda x: 2 * tf.debugging.check_numerics(x, "")))
    to_saved_model(model, path.with_name("saved"))
    to_onnx(path.with_name("saved"), path)
    np.testing.assert_array_equal(run(path, normal(2, 3)), 2 * normal(2, 3))
