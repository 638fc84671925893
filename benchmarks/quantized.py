"""What dtype="int8" gains and costs on ResNet50, MiniLM and a CNN trained on Fashion-MNIST."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import keras_hub
import numpy as np
import onnxruntime
from keras import layers
from sklearn.datasets import load_sample_images

import keras_rectifiers as kr
from keras_rectifiers_export import to_onnx
from networks import manual_sentences
from timing import Feed, print_table, time_files

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion_mnist

MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"


def export_both(model: Any, sample: Any, folder: Path) -> tuple[dict[str, Path], Any]:
    files = {dtype: folder / f"{dtype}.onnx" for dtype in ("float32", "int8")}
    to_onnx(model, files["float32"], progress=False)
    return files, to_onnx(model, files["int8"], sample, dtype="int8", progress=False)


def row(name: str, files: dict[str, Path], report: Any, feed: Feed, kept: str) -> list[object]:
    times = [
        time_files({d: (file, feed) for d, file in files.items()}, threads) for threads in (1, 2)
    ]
    sizes = f"{report.float32_size / 1e6:.1f} to {report.size / 1e6:.1f}"
    sizes = "under 1" if report.float32_size < 1e6 else sizes
    gains = [t["float32"] / t["int8"] for t in times]
    kept += " (inconclusive)" if report.inconclusive else ""
    return [name, sizes, *gains, f"{report.max_scaled_error:.3f}", len(report.float32_layers), kept]


def resnet(folder: Path) -> list[list[object]]:
    model = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet50.a1_in1k")
    rng, photos = np.random.default_rng(0), load_sample_images().images
    corners = zip(rng.integers(0, 200, 200), rng.integers(0, 400, 200), strict=True)
    crops = np.stack(
        [photos[i // 2 % 2][y : y + 224, x : x + 224] for i, (y, x) in enumerate(corners)]
    )
    images = np.asarray(model.preprocessor(crops))
    network = keras.Sequential(
        [keras.Input((224, 224, 3), name="x"), keras.Model(model.input, model.output)]
    )
    network.compile(loss=model.loss)
    files, report = export_both(network, images, folder)
    (agreement,) = report.top1_agreement.values()
    return [
        row(
            "ResNet50, 1 photo",
            files,
            report,
            {"x": images[:1]},
            f"top-1 agreement {agreement:.0%}",
        )
    ]


def minilm(folder: Path) -> list[list[object]]:
    """The sentences are from Python's manual. The cosine is over ones that the export never saw."""
    sentences = manual_sentences()
    model = keras_hub.models.BertBackbone.from_preset(MINILM)

    def tokenized(sentences: list[str], length: int) -> Feed:
        tokenize = keras_hub.models.BertTextClassifierPreprocessor.from_preset(
            MINILM, sequence_length=length
        )
        return {name: np.asarray(x, "int32") for name, x in tokenize(sentences).items()}

    files, report = export_both(model, tokenized(sentences[:240], 32), folder)
    unseen, embeddings = tokenized(sentences[240:], 32), []
    for file in files.values():
        (tokens,) = onnxruntime.InferenceSession(file).run(["sequence_output"], unseen)
        pooled = (tokens * unseen["padding_mask"][..., None]).sum(axis=1)
        embeddings.append(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))
    cosine = f"mean cosine {np.mean(np.sum(embeddings[0] * embeddings[1], axis=1)):.3f}"
    return [
        row(
            f"MiniLM, {batch}×{length}", files, report, tokenized(sentences[:batch], length), cosine
        )
        for batch, length in ((1, 16), (8, 128))
    ]


def fashion(folder: Path, data: Path | None) -> list[list[object]]:
    x, y, x_test, y_test = fashion_mnist.load(data)
    x, x_test, rows = x.reshape(-1, 28, 28, 1), x_test.reshape(-1, 28, 28, 1), []
    for name in ("relu", "rrelu", "silu", "gelu", "hard_swish"):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((28, 28, 1), name="x")])
        for filters in (32, 64):
            for layer in (
                layers.Conv2D(filters, 3),
                layers.BatchNormalization(),
                kr.get(name),
                layers.MaxPooling2D(),
            ):
                model.add(layer)
        model.add(layers.Flatten())
        model.add(layers.Dense(10, "softmax"))
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(x, y, batch_size=128, epochs=2, verbose=0)
        files, report = export_both(model, x[:4000], folder)
        scores = (
            onnxruntime.InferenceSession(f).run(None, {"x": x_test})[0] for f in files.values()
        )
        before, after = (np.mean(s.argmax(1) == y_test) for s in scores)
        kept = f"accuracy {before:.2%} to {after:.2%}"
        rows.append(row(f"CNN with `{name}`, 32 images", files, report, {"x": x_test[:32]}, kept))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="resnet, minilm or fashion; default: all")
    parser.add_argument(
        "--data", type=Path, help="a folder with Fashion-MNIST; default: download it"
    )
    args = parser.parse_args()
    parts = {
        "resnet": resnet,
        "minilm": minilm,
        "fashion": lambda folder: fashion(folder, args.data),
    }
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in args.names or parts for row in parts[name](Path(folder))]
    header = [
        "Model",
        "MB",
        "Speed-up",
        "On 2 threads",
        "Error",
        "Layers in float32",
        "What is kept",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
