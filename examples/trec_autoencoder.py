"""A zero-bias autoencoder with TRec (Konda et al. 2015) beside the same one with ReLU."""

import tempfile
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import fashion_mnist
import keras_rectifiers as kr
from keras_rectifiers_export import to_onnx

UNITS = 256


class Autoencoder(keras.Model):
    """No biases, and the decoder is the encoder's kernel transposed, as in the paper."""

    def __init__(self, activation):
        super().__init__()
        dense = keras.layers.Dense(UNITS, use_bias=False)
        self.encoder = keras.Sequential([keras.Input((784,), name="image"), dense, activation])

    def call(self, x, training=False):
        kernel = self.encoder.layers[0].kernel
        return keras.ops.matmul(self.encoder(x, training=training), keras.ops.transpose(kernel))


def mosaic(columns, rows, per_row):
    tiles = columns.T[: rows * per_row].reshape(rows, per_row, 28, 28)
    tiles = tiles / np.abs(tiles).max(axis=(2, 3), keepdims=True)
    tiles = np.pad(tiles, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=1)
    return tiles.transpose(0, 2, 1, 3).reshape(rows * 30, per_row * 30)


def main():
    args = fashion_mnist.parser(__doc__, "autoencoder.png", epochs=30).parse_args()
    x, _, x_test, _ = fashion_mnist.load(args.data)
    x, x_test = x - x.mean(axis=0), x_test - x.mean(axis=0)  # Without biases, the data is centred.
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    rows = []
    for axes, name, label in zip(
        figure.subplots(1, 2), ("relu", "trec"), ("ReLU", "TRec"), strict=True
    ):
        keras.utils.set_random_seed(0)
        model = Autoencoder(kr.get(name, name="code"))
        rate = keras.optimizers.schedules.CosineDecay(1e-3, args.epochs * len(x) // 200)
        model.compile(keras.optimizers.Adam(rate), "mse")
        model.fit(x, x, batch_size=200, epochs=args.epochs, verbose=2)

        kernel = model.encoder.get_weights()[0]
        encoders = {label: model.encoder}
        if name == "trec":
            kept = kr.swap_activations(model.encoder, "trec", kr.TRec(keep_threshold=True))
            encoders = {"TRec, threshold dropped": model.encoder, "TRec, threshold kept": kept}
        for title, encoder in encoders.items():
            error = np.mean((np.asarray(encoder(x_test)) @ kernel.T - x_test) ** 2)
            code = kr.activation_stats(encoder, x_test, 1000)["code"]
            with tempfile.TemporaryDirectory() as folder:
                report = to_onnx(encoder, Path(folder, "encoder.onnx"), x_test)
            print(report)
            rows.append(f"| {title} | {error:.4f} | {code.sparsity:.1%} | {code.dead:.1%} |")

        axes.imshow(mosaic(kernel, 6, 9), cmap="gray", vmin=-1, vmax=1)
        axes.set_title(f"{label}: the first 54 of {UNITS} filters")
        axes.axis("off")
    print(f"\nAn all-zero reconstruction has an error of {np.mean(x_test**2):.4f}.\n")
    print("| Encoder | Test error (MSE) | Zeros in the code | Dead units |\n|---|---|---|---|")
    print("\n".join(rows))
    figure.savefig(args.figure, dpi=100)


if __name__ == "__main__":
    main()
