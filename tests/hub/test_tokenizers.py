"""Tokenizer files, against keras-hub's preprocessors on texts that the export never saw."""

import importlib
import io
import json
import os
from pydoc_data.topics import topics

import families
import numpy as np
import onnxruntime
import pytest

from keras_rectifiers_export import ExportError, UsageError, to_onnx, to_saved_model, verify

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:You are using a softmax")]

MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


def load(text):
    return importlib.import_module("tokenizers").Tokenizer.from_str(text)


def trained_pieces(**options):
    lines = (line for line in topics["specialnames"].splitlines() if line[:1].isalpha())
    importlib.import_module("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=(file := io.BytesIO()),
        vocab_size=400,
        minloglevel=3,
        **options,
    )
    return file.getvalue()


def albert(models):
    names = {"pad_id": 3, "bos_piece": "[CLS]", "eos_piece": "[SEP]"}
    pieces = trained_pieces(user_defined_symbols="[MASK]", **names)
    return models.AlbertTextClassifierPreprocessor(models.AlbertTokenizer(pieces), 32)


def llama(models):
    exact = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    pieces = trained_pieces(model_type="bpe", byte_fallback=True, **exact)
    return models.LlamaCausalLMPreprocessor(models.LlamaTokenizer(pieces), 32)


PREPROCESSORS = {
    "WordPiece": lambda m: m.BertTextClassifierPreprocessor.from_preset(MINILM, sequence_length=32),
    "byte-pair": lambda m: m.CausalLMPreprocessor.from_preset(SMOLLM, sequence_length=32),
    "SentencePiece unigram": albert,
    "SentencePiece byte-pair": llama,
}


def random_texts():
    rng = np.random.default_rng(5)
    blocks = [(32, 127)] * 9 + [(0, 0x250), (0x300, 0x530), (0x2000, 0x2200), (0x3000, 0x3100)]
    letters = ((chr(rng.integers(*rng.choice(blocks))) for _ in range(n % 50)) for n in range(300))
    return list(map("".join, letters))


@pytest.mark.parametrize("kind", PREPROCESSORS)
def test_the_ids_are_the_preprocessors(kind):
    task = importlib.import_module("keras_rectifiers_export.tokenizer.task")
    preprocessor, texts = PREPROCESSORS[kind](families.hub().models), random_texts()
    converted = task.convert(preprocessor, ["token_ids", "padding_mask"], None, pads=True)
    expected = getattr(preprocessor, "generate_preprocess", preprocessor)(texts)
    encoded = load(converted.json).encode_batch(texts)
    np.testing.assert_array_equal([x.ids for x in encoded], expected["token_ids"])
    np.testing.assert_array_equal([x.attention_mask for x in encoded], expected["padding_mask"])


def classifier(*words):
    models = families.hub().models
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", *words]
    preprocessor = models.BertTextClassifierPreprocessor(models.BertTokenizer(vocabulary, True), 8)
    return models.BertTextClassifier(families.backbone("Bert"), 2, preprocessor)


def test_a_task_is_served_from_its_two_files_which_are_replaced_together(path, monkeypatch):
    model, texts = classifier("cat", "##s"), ["Cats, a b", "", "a " * 20]
    beside, report = path.with_name("model.tokenizer.json"), to_onnx(model, path)
    assert report.tokenizer == str(beside) and "type_ids to segment_ids" in str(report)
    encoded = load(beside.read_text("utf-8")).encode_batch(texts)
    feed = {
        name: np.array([getattr(x, field) for x in encoded], "int32")
        for name, field in report.tokenizer_fields.items()
    }
    (got,) = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(got, model.predict(texts, verbose=0), atol=1e-5)
    assert verify(model, path, texts).passed

    before, other, replace = (path.read_bytes(), beside.read_bytes()), classifier("dog"), os.replace

    def fail_on_the_model(source, target):
        if target == path:
            raise PermissionError
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(UsageError):
        patch.setattr(os, "replace", fail_on_the_model)
        to_onnx(other, path, texts)
    assert (path.read_bytes(), beside.read_bytes()) == before

    beside.write_text(json.dumps({"edited": True}))
    with pytest.raises(UsageError, match="left alone"):
        to_onnx(other, path, texts)
    beside.write_bytes(before[1])
    assert to_onnx(other, path, other.preprocessor(texts)).tokenizer is None
    assert [file.name for file in path.parent.iterdir()] == ["model.onnx"]


def test_what_has_no_tokenizer_file_is_refused_with_the_way_out(path):
    model = classifier()
    with pytest.raises(ExportError, match=r"sample=model\.preprocessor\("):
        to_saved_model(model, path, ["a b"])
    model.preprocessor.tokenizer.split = False
    with pytest.raises(ExportError, match=r"sample=model\.preprocessor\("):
        to_onnx(model, path, ["a b"])
