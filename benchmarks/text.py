"""A text classifier's file against `predict`, both from raw sentences."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf

import networks
from keras_rectifiers_export import to_onnx
from timing import interleaved, print_table

WORDS = 20_000


def sentences(count: int) -> np.ndarray:
    """Twenty words each, some of them unknown, with capitals and punctuation."""
    rng = np.random.default_rng(0)
    rows = rng.integers(0, WORDS * 1.1, (count, 4, 5))
    clauses = ([" ".join(f"word{n}" for n in clause) for clause in row] for row in rows)
    return np.array([", ".join(row).capitalize() + "!" for row in clauses], object)


if __name__ == "__main__":
    model, rows = networks.text_classifier(WORDS), []
    with tempfile.TemporaryDirectory() as folder:
        to_onnx(model, path := Path(folder, "text.onnx"), progress=False)
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options)
    for batch in (1, 256):
        x = sentences(batch)
        jobs = {
            "predict": functools.partial(model.predict, tf.constant(x), batch, verbose=0),
            "predict_on_batch": functools.partial(model.predict_on_batch, tf.constant(x)),
            "file": functools.partial(session.run, None, {"text": x}),
        }
        np.testing.assert_allclose(jobs["file"]()[0], jobs["predict"](), atol=1e-5)
        rows.append([batch, *(1e3 * seconds for seconds in interleaved(jobs, 50).values())])
    print_table(["Batch", "`predict`, ms", "`predict_on_batch`, ms", "The file, ms"], rows)
