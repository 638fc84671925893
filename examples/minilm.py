"""Export a pretrained sentence encoder, all-MiniLM-L6-v2 by the sentence-transformers project.

It downloads 90 MB, and needs the `hub` extra.
"""

import keras_hub
import numpy as np
import onnxruntime

from keras_rectifiers_export import to_onnx

PRESET = "hf://sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "A kitten is napping on a couch.", "Interest rates rose."]

model = keras_hub.models.BertBackbone.from_preset(PRESET)
tokenize = keras_hub.models.BertTextClassifierPreprocessor.from_preset(PRESET, sequence_length=16)
sample = {name: np.asarray(array, "int32") for name, array in tokenize(SENTENCES).items()}
print(to_onnx(model, "minilm.onnx", sample))

session = onnxruntime.InferenceSession("minilm.onnx")
(tokens,) = session.run(["sequence_output"], sample)
embeddings = (tokens * sample["padding_mask"][..., None]).sum(axis=1)
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
for sentence, similarity in zip(SENTENCES, embeddings @ embeddings[0], strict=True):
    print(f"{similarity:5.2f}  {sentence}")
