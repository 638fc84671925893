"""Each pair of modes with a tokenizer or a cache in it. tests/export has the others."""

import importlib
from pydoc_data.topics import topics

import families
import keras
import numpy as np
import onnxruntime
import pytest
from test_tokenizers import llama, load

from keras_rectifiers_export import UsageError, to_onnx, verify

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:You are using a softmax")]

TEXTS = [line for line in topics["specialnames"].splitlines() if len(line) > 40][:48]
LIMITS = {None: 1e-5, "float16": 1e-2, "int8": 0.15}


def error(got, want):
    return np.sqrt(np.square(got - want).mean()) / want.std()


@pytest.mark.parametrize("dtype", LIMITS)
def test_a_cache_with_a_tokenizer(dtype, path):
    models = families.hub().models
    backbone = models.LlamaBackbone(**families.LLAMA | {"vocabulary_size": 400, "num_layers": 1})
    model = models.LlamaCausalLM(families.shaken(backbone), llama(models))
    report = to_onnx(model, path, TEXTS, cache=True, dtype=dtype)
    assert report.compared["model"] + report.left_out.get("calibration", 0) >= len(TEXTS)
    assert verify(model, path, TEXTS, cache=True, dtype=dtype).passed
    ids = np.array([load(path.with_suffix(".tokenizer.json").read_text()).encode("A list").ids])
    session = onnxruntime.InferenceSession(path)
    past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), "f") for x in session.get_inputs()[1:]}
    logits = session.run(None, {"input_ids": ids, **past})[0]
    want = model(model.preprocessor.generate_preprocess(["A list"]))[:, ids.shape[1] - 1]
    assert error(logits[:, 0], np.asarray(want)) < LIMITS[dtype]


class Head(keras.layers.Layer):
    """Adds the sum of all earlier calls' first rows, or noise."""

    def __init__(self, mode):
        super().__init__()
        self.mode, self.seeds = mode, keras.random.SeedGenerator(0)
        self.total = self.add_weight((16,), "zeros", trainable=False)

    def call(self, x):
        if self.mode == "random":
            return x + 1e-3 * keras.random.normal(keras.ops.shape(x), seed=self.seeds)
        y = x + self.total
        if self.mode == "state":
            self.total.assign(0.5 * y[0])
        return y


def classifier(mode):
    models = importlib.import_module("keras_hub").models
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"the a of is to and in be".split()]
    backbone = families.backbone("Bert")
    scores = keras.layers.Dense(8)(Head(mode)(backbone(backbone.input)["pooled_output"]))
    model = models.TextClassifier(inputs=backbone.input, outputs=scores, compile=False)
    model.preprocessor = models.BertTextClassifierPreprocessor(
        models.BertTokenizer(words, True), 12
    )
    return model


@pytest.mark.parametrize("mode", ["state", "random", "float16", "int8", "channels first"])
def test_a_tokenizer_with(mode, path):
    model = classifier(mode)
    if mode == "channels first":
        with pytest.raises(UsageError, match="a model with an image"):
            to_onnx(model, path, TEXTS, channels_first=True)
        return
    dtype = mode if mode in LIMITS else None
    report = to_onnx(model, path, TEXTS, dtype=dtype, random=mode == "random")
    assert bool(report.state) == (mode == "state")
    encoded = load(path.with_suffix(".tokenizer.json").read_text()).encode_batch(TEXTS[:16])
    feed = {
        name: np.array([getattr(x, field) for x in encoded], "int32")
        for name, field in report.tokenizer_fields.items()
    }
    feed |= {name: np.zeros(16, "f") for name in report.state.values()}
    got = onnxruntime.InferenceSession(path).run(None, feed)[0]
    limit = 0.02 if mode == "random" else LIMITS[dtype]
    assert error(got, model.predict(TEXTS[:16], verbose=0)) < limit
