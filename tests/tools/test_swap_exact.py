"""A swap changes the activation and nothing else, or is refused."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_rectifiers as kr
from backends import BACKEND, tensorflow_only
from keras_rectifiers.tools import copying, swap

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def output(model, x=X):
    return ops.convert_to_numpy(model(x))


def chain(*steps, shape=(4,)):
    x = y = keras.Input(shape)
    for step in steps:
        y = step(y)
    return keras.Model(x, y)


class Holder(layers.Layer):
    """It has no config, and `use` says what it does with what it holds."""

    def __init__(self, make, use, **kwargs):
        super().__init__(**kwargs)
        self.held, self.use = make(self), use

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.use(self.held, x)


def tf_variable(_):
    import tensorflow as tf

    return tf.Variable(np.random.normal(size=4).astype("float32"))


def in_a_closure(layer):
    layer.inner = inner = layers.Activation("relu")
    return lambda x: inner(x)


def in_a_helper(layer):
    layer.inner = layers.Activation("relu")
    return types.SimpleNamespace(lock=threading.Lock(), step=layer.inner)


def times(held, x):
    return x * held


@pytest.mark.parametrize(
    "make",
    [
        lambda _: np.random.normal(size=4).astype("float32"),
        lambda _: np.float32(np.random.normal()),
        lambda _: ops.convert_to_tensor(np.random.normal(size=4).astype("float32")),
        pytest.param(tf_variable, marks=tensorflow_only),
    ],
)
def test_whatever_a_layer_holds_comes_across(make):
    model = chain(layers.ReLU(), Holder(make, times))
    factor = np.asarray(output(model, np.ones((1, 4), "float32")))
    swapped = kr.swap_activations(model, "relu", "tanh")
    np.testing.assert_allclose(output(swapped), np.tanh(X) * factor, atol=1e-6)


@pytest.mark.parametrize(
    "make", [lambda _: np.ones(4, "float32"), pytest.param(tf_variable, marks=tensorflow_only)]
)
def test_the_copy_has_its_own_arrays_and_variables(make):
    model = chain(layers.ReLU(), Holder(make, times))
    before, held = output(model), kr.swap_activations(model, "relu", "elu").layers[-1].held
    held.fill(0) if isinstance(held, np.ndarray) else held.assign(np.zeros(4))
    np.testing.assert_array_equal(output(model), before)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (in_a_closure, lambda held, x: held(x)),
        (in_a_helper, lambda held, x: held.step(x)),
        (lambda _: {"a": ({"b": [layers.ReLU()]},)}, lambda held, x: held["a"][0]["b"][0](x)),
    ],
)
def test_every_way_to_a_sublayer_leads_to_the_copy(make, use):
    model = chain(Holder(make, use))
    swapped = kr.swap_activations(model, "relu", "tanh")
    np.testing.assert_allclose(output(swapped), np.tanh(X), atol=1e-6)
    np.testing.assert_array_equal(output(model), np.maximum(X, 0))


def test_shared_weights_stay_shared():
    dense = layers.Dense(4, "relu")
    steps = [layers.TimeDistributed(dense), layers.GlobalAveragePooling1D(), dense]
    swapped = kr.swap_activations(chain(*steps, shape=(2, 4)), "relu", "tanh")
    assert len(swapped.weights) == 2
    kernel, x = dense.get_weights()[0], X.reshape(4, 2, 4)
    expected = np.tanh(np.tanh(x @ kernel).mean(axis=1) @ kernel)
    np.testing.assert_allclose(output(swapped, x), expected, atol=1e-6)


def test_a_part_of_another_model_and_a_very_deep_one(tmp_path):
    whole = chain(*(layers.ReLU() for _ in range(400)), layers.Dense(3))
    part = keras.Model(whole.input, whole.layers[-2].output)
    kr.swap_activations(part, lambda s: s.layer is whole.layers[-2], "tanh").save(
        tmp_path / "m.keras"
    )
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_allclose(output(loaded), np.tanh(np.maximum(X, 0)), atol=1e-6)


class Warmup(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01 * ops.cast(step + 1, "float32")


def test_own_losses_metrics_and_schedules_come_across_and_training_starts_afresh():
    def twice(y, predicted):
        return 2 * ops.mean(ops.abs(y - predicted), axis=-1)

    model = chain(layers.Dense(4, "relu"))
    model.compile(keras.optimizers.Adam(Warmup(), clipnorm=3), twice, metrics=[twice])
    model.fit(X, X, verbose=0)
    weights, swapped = model.get_weights(), kr.swap_activations(model, "relu", kr.PReLU(1.0))
    assert int(swapped.optimizer.iterations.numpy()) == 0 and swapped.optimizer.clipnorm == 3
    logs = swapped.fit(X, X, verbose=0).history
    expected = 2 * np.abs(X @ weights[0] + weights[1] - X).mean()
    assert logs["loss"] == logs["twice"] == pytest.approx([expected], 1e-5)
    assert swapped.layers[1].activation.get_weights()[0] != 1
    np.testing.assert_array_equal(model.get_weights()[0], weights[0])
    assert int(model.optimizer.iterations.numpy()) == 1


@pytest.mark.parametrize("base", [layers.ReLU, kr.ReLU])
def test_a_subclass_is_swapped_unless_it_does_more(base):
    class Plain(base):
        pass

    class Twice(base):
        def call(self, x):
            return 2 * super().call(x)

    swapped = kr.swap_activations(chain(Plain()), "relu", "tanh")
    np.testing.assert_allclose(output(swapped), np.tanh(X), atol=1e-6)
    with pytest.raises(ValueError, match="relu in 'twice'"):
        kr.swap_activations(chain(layers.ReLU(), Twice(name="twice")), "relu", "tanh")


@pytest.mark.parametrize("held", [keras.activations.relu, lambda x: ops.relu(x)])
def test_a_held_activation_that_the_trial_does_not_reach(held):
    block = Holder(lambda _: held, lambda act, x: act(x) if x.shape[0] > 4 else x)
    swapped = kr.swap_activations(chain(layers.Dense(4, "relu"), block), "relu", "tanh")
    kernel = swapped.layers[1].get_weights()[0]
    np.testing.assert_allclose(output(swapped), np.tanh(np.tanh(X @ kernel)), atol=1e-6)


class HandsOn(layers.Layer):
    def __init__(self):
        super().__init__()
        self.activation = keras.activations.relu
        self.dense = layers.Dense(4, self.activation)

    def call(self, x):
        return self.dense(x)


def test_a_function_that_is_only_handed_on_is_one_site():
    assert [site.role for site in kr.find_sites(chain(HandsOn()))] == ["argument"]


SHARED = {"relu": layers.ReLU(), "dense": layers.Dense(4, name="global")}


@pytest.mark.parametrize("use", [lambda _, x: SHARED["relu"](x), lambda _, x: layers.ReLU()(x)])
def test_an_activation_layer_that_nothing_holds_is_refused(use):
    model = chain(layers.ReLU(), Holder(lambda _: None, use, name="block"))
    with pytest.raises(ValueError, match="relu in 'block'"):
        kr.swap_activations(model, "relu", "tanh")


def test_a_copy_that_would_run_the_original_is_refused():
    block = Holder(lambda _: SHARED["dense"], lambda _, x: SHARED["dense"](x))
    with pytest.raises(ValueError, match=r"layer 'global'.*would run the original"):
        kr.swap_activations(chain(layers.ReLU(), block), "relu", "tanh")


def test_a_copy_that_computes_something_else_names_the_layer():
    def use(act, x):
        return act(x) * (2 if isinstance(act, layers.Layer) else 1)

    model = chain(layers.Dense(4), Holder(lambda _: ops.softplus, use, name="picky"), kr.SiLU())
    with pytest.raises(ValueError, match=r"layer 'picky'.*computes something else"):
        kr.swap_activations(model, "softplus", "tanh")


def test_a_fault_in_copying_weights_is_caught(monkeypatch):
    model = chain(layers.Dense(4, "relu", name="first"))
    monkeypatch.setattr(swap, "copy_of", copying.trial_copy_of)
    with pytest.raises(ValueError, match=r"layer 'first'.*shared differently"):
        kr.swap_activations(model, "relu", "tanh")


def test_a_result_that_cannot_run_is_refused():
    relu = layers.ReLU(name="both")
    model = chain(layers.Dense(8), relu, layers.Dense(3), relu)
    with pytest.raises(ValueError, match=r"(?s)several widths.*both"):
        kr.swap_activations(model, "relu", kr.PReLU(axis=-1))


def test_a_model_that_draws_at_inference_can_be_swapped():
    noise = Holder(lambda _: None, lambda _, x: x + np.float32(np.random.normal()))
    swapped = kr.swap_activations(chain(layers.ReLU(), noise), "relu", "tanh")
    assert [site.name for site in kr.find_sites(swapped)] == ["tanh"]


@tensorflow_only
@pytest.mark.parametrize("how", ["method", "attribute", "held"])
def test_a_traced_function_is_traced_again(how):
    import tensorflow as tf

    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.act = tf.function(tf.nn.relu) if how == "held" else keras.activations.relu
            self.step = tf.function(self.plain) if how == "attribute" else self.plain

        def plain(self, x):
            return self.act(x)

        @tf.function
        def method(self, x):
            return self.act(x)

        def call(self, x):
            return self.method(x) if how == "method" else self.step(x)

    model = chain(Block())
    output(model)
    swapped = kr.swap_activations(model, "relu", "tanh", X)
    np.testing.assert_allclose(output(swapped), np.tanh(X), atol=1e-6)
    np.testing.assert_array_equal(output(model), np.maximum(X, 0))
    (stats,) = kr.activation_stats(model, X).values()
    assert stats.sparsity == (X <= 0).mean()


@tensorflow_only
@pytest.mark.parametrize("concrete", [False, True])
def test_an_activation_in_a_finished_trace_is_refused(concrete):
    import tensorflow as tf

    traced = tf.function(lambda x: tf.nn.relu(x), input_signature=[tf.TensorSpec((None, 4))])
    SHARED["traced"] = traced.get_concrete_function() if concrete else traced
    block = Holder(lambda _: None, lambda _, x: SHARED["traced"](x), name="block")
    model = chain(layers.ReLU(), block)
    output(model)
    with pytest.raises(ValueError, match="relu in 'block'"):
        kr.swap_activations(model, "relu", "tanh")


@tensorflow_only
def test_a_saved_model_inside_gets_its_own_weights(tmp_path):
    chain(layers.Dense(4, "elu")).export(tmp_path / "inner", verbose=False)
    model = chain(layers.TFSMLayer(str(tmp_path / "inner"), name="inner"), layers.ReLU())
    with pytest.raises(ValueError, match="elu in 'inner'"):
        kr.swap_activations(model, "elu", "tanh")
    before, swapped = output(model), kr.swap_activations(model, "relu", "sigmoid")
    swapped.set_weights([0 * w for w in swapped.get_weights()])
    np.testing.assert_array_equal(output(swapped), 0.5)
    np.testing.assert_array_equal(output(model), before)


@pytest.mark.skipif(BACKEND != "torch", reason="needs PyTorch")
def test_a_torch_module_inside_gets_its_own_weights():
    import torch

    inner = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model = chain(layers.TorchModuleWrapper(inner, output_shape=(None, 4)), layers.ReLU())
    before = {name: value.clone() for name, value in inner.state_dict().items()}
    swapped = kr.swap_activations(model, "relu", "tanh", X)
    swapped.compile("sgd", "mse")
    loss = swapped.fit(X, X, epochs=2, verbose=0).history["loss"]
    assert loss[1] < loss[0]
    assert all(torch.equal(value, before[name]) for name, value in inner.state_dict().items())


def test_the_model_is_left_as_it_was_while_threads_use_it():
    dense = [layers.Dense(4, "relu", activity_regularizer="l1") for _ in range(3)]
    model = chain(*dense, layers.Lambda(lambda x: 2 * x))
    before, losses = output(model), list(map(id, model.losses))
    jobs = [
        lambda: kr.swap_activations(model, "relu", "gelu"),
        lambda: kr.activation_stats(model, X),
    ]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(job) for job in jobs * 3]
        while not all(future.done() for future in futures):
            assert all(x.activation is keras.activations.relu for x in dense)
            assert not any("call" in vars(x) for x in dense)
        assert all(future.result() for future in futures)
    assert list(map(id, model.losses)) == losses
    np.testing.assert_array_equal(output(model), before)


def test_recurrent_state_is_copied_and_left_as_it_was():
    x, rnn = keras.Input((2, 4), batch_size=4), layers.GRU(3, stateful=True)
    model, data = keras.Model(x, layers.ReLU()(rnn(x))), X.reshape(4, 2, 4)
    output(model, data)
    swapped = kr.swap_activations(model, "relu", "trec")
    np.testing.assert_allclose(output(swapped, data), output(model, data), atol=1e-6)
