"""Sparse autoencoders with ReLU and L1, TRec, JumpReLU and TopK: error against active units."""

import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers
from matplotlib.figure import Figure

import fashion_mnist
import keras_rectifiers as kr
from keras_rectifiers_export import to_onnx

UNITS, BATCH = 1024, 200
# By name: the activation, made from the setting that trades error for sparsity, and its values.
CODES = {
    "ReLU and L1": (
        lambda weight: kr.ReLU(activity_regularizer=keras.regularizers.L1(weight), name="code"),
        (0.3, 1.0, 2.0),
    ),
    "TRec": (lambda at: kr.TRec(at, keep_threshold=True, name="code"), (0.25, 0.5, 1.0)),
    "JumpReLU": (lambda l0: kr.JumpReLU(0.1, bandwidth=0.2, l0=l0, name="code"), (0.02, 0.06, 0.2)),
    "TopK": (lambda k: kr.TopK(k, name="code"), (64, 32, 16)),
}
DROPPED = "TRec, threshold dropped"


def squared_error(x, reconstruction):
    return keras.ops.sum(keras.ops.square(x - reconstruction), axis=-1)


def train(activation, x, epochs):
    """The encoder and the decoder. TRec's paper uses no biases, which could undo its threshold."""
    use_bias = not isinstance(activation, kr.TRec)
    dense = layers.Dense(UNITS, use_bias=use_bias)
    encoder = keras.Sequential([keras.Input((784,), name="image"), dense, activation])
    # Without unit norms, a larger decoder would make any penalty on the code as small as it liked.
    unit_norm = keras.constraints.UnitNorm(axis=1)
    decoder = layers.Dense(784, use_bias=use_bias, kernel_constraint=unit_norm)
    model = keras.Sequential([encoder, decoder])
    model.build((None, 784))
    decoder.kernel.assign(unit_norm(keras.ops.transpose(dense.kernel)))
    rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * len(x) // BATCH)
    model.compile(keras.optimizers.Adam(rate), squared_error)
    model.fit(x, x, batch_size=BATCH, epochs=epochs, verbose=0)
    return encoder, decoder


def measure(name, setting, encoder, decoder, x):
    """Export the encoder, print its row of the table, and give its active units and its error."""
    with tempfile.TemporaryDirectory() as folder:
        report = to_onnx(encoder, Path(folder, "encoder.onnx"), x[:1000], progress=False)
    code = kr.activation_stats(encoder, x, 1000)["code"]
    active, error = code.firing.sum(), np.mean((np.asarray(decoder(encoder(x))) - x) ** 2)
    verdict = "inconclusive" if report.inconclusive else "verified"
    print(f"| {name} | {setting} | {active:.1f} | {error:.4f} | {code.dead:.1%} | {verdict} |")
    return active, error


def mosaic(encoder, decoder, x):
    """What the twelve units that fire most often add to an image."""
    firing = kr.activation_stats(encoder, x, 1000)["code"].firing
    tiles = decoder.get_weights()[0][np.argsort(-firing)[:12]].reshape(3, 4, 28, 28)
    tiles = tiles / np.abs(tiles).max(axis=(2, 3), keepdims=True)
    tiles = np.pad(tiles, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=1)
    return tiles.transpose(0, 2, 1, 3).reshape(3 * 30, 4 * 30)


def draw(curves, mosaics, path):
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1.15, 1))
    axes = left.subplots()
    for name, points in curves.items():
        axes.plot(*np.transpose(points), "o-", label=name)
    axes.set(xscale="log", xlabel="Active units per image", ylabel="Test error (MSE)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend()
    for axes, (title, image) in zip(right.subplots(2, 2).flat, mosaics.items(), strict=True):
        axes.imshow(image, cmap="gray", vmin=-1, vmax=1)
        axes.set_title(title, fontsize=10)
        axes.axis("off")
    right.suptitle("The decoder's rows for the busiest units", fontsize=10)
    figure.savefig(path, dpi=100)


def main():
    parser = fashion_mnist.parser(__doc__, "autoencoder.png", epochs=4)
    parser.add_argument("--quick", action="store_true", help="try one setting of each, not three")
    args = parser.parse_args()
    x, _, x_test, _ = fashion_mnist.load(args.data)
    x, x_test = x - x.mean(axis=0), x_test - x.mean(axis=0)
    print(f"Predicting the mean image has an error of {np.mean(x_test**2):.4f}.\n")
    print("| Code | Setting | Active units | Test error | Dead units | ONNX |\n" + "|---" * 6 + "|")
    curves, mosaics = {}, {}
    for name, (make, settings) in CODES.items():
        for setting in settings[1:2] if args.quick else settings:
            keras.utils.set_random_seed(0)
            encoder, decoder = train(make(setting), x, args.epochs)
            curves.setdefault(name, []).append(measure(name, setting, encoder, decoder, x_test))
            if setting == settings[1]:
                mosaics[f"{name}, {setting}"] = mosaic(encoder, decoder, x_test)
            if setting == settings[1] and name == "TRec":  # As TRec infers by default.
                measure(
                    DROPPED, setting, kr.swap_activations(encoder, "trec", "relu"), decoder, x_test
                )
    draw(curves, mosaics, args.figure)


if __name__ == "__main__":
    main()
