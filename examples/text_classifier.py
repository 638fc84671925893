"""From sentences to an ONNX file that takes sentences."""

import itertools

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from keras import layers

import keras_rectifiers as kr
from keras_rectifiers_export import to_onnx

FRAMES = ["The {} was {}.", "What a {1} {0}!", "I found this {} quite {}, to be honest."]
THINGS = ["film", "café", "hotel", "book", "concert"]
VERDICTS = {"dull": 0, "dreadful": 0, "noisy": 0, "lovely": 1, "gripping": 1, "superb": 1}

keras.utils.set_random_seed(0)
reviews = list(itertools.product(FRAMES, THINGS, VERDICTS))
sentences = tf.constant([frame.format(thing, word) for frame, thing, word in reviews])
labels = np.array([VERDICTS[word] for _, _, word in reviews])

words = layers.TextVectorization()
words.adapt(sentences)
model = keras.Sequential(
    [
        keras.Input((), dtype="string", name="sentence"),
        words,
        layers.Embedding(words.vocabulary_size(), 16, mask_zero=True),
        layers.Dense(16, kr.GELU()),
        layers.GlobalAveragePooling1D(),
        layers.Dense(1, "sigmoid", name="liked"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
model.fit(sentences, labels, epochs=20, verbose=0)

print(to_onnx(model, "reviews.onnx"))  # No sample: the check takes words from the vocabulary.

new = ["SUPERB café!!", "The opera?\tDreadful, really.", "A lovely, gripping tale"]
(answers,) = onnxruntime.InferenceSession("reviews.onnx").run(None, {"sentence": new})
expected = model.predict(tf.constant(new), verbose=0)
for sentence, ours, theirs in zip(new, answers[:, 0], expected[:, 0], strict=True):
    print(f"onnxruntime {ours:.3f}  Keras {theirs:.3f}  {sentence!r}")
