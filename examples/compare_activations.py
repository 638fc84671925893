"""Compare the activations on one network: accuracy over seeds, dead units and latency."""

import sys
import tempfile
import timeit
from pathlib import Path

import keras
import numpy as np
import onnxruntime
from matplotlib.figure import Figure
from scipy import stats

import fashion_mnist
import keras_rectifiers as kr
from keras_rectifiers_export import to_onnx

FAILED_BELOW = 20  # Guessing scores 10%.
MIXED = ["relu", "elu", "gelu"]  # The parts of "mixture", if no activation is named.


def train(name, parts, seed, x, y, epochs):
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    hidden = [step for size in (256, 128, 128) for step in (keras.layers.Dense(size), kr.ReLU())]
    model = keras.Sequential([keras.Input((784,), name="x"), *hidden, keras.layers.Dense(10)])
    new = kr.Mixture([kr.get(part) for part in parts]) if name == "mixture" else kr.get(name)
    model = kr.swap_activations(model, "relu", new)
    rate = keras.optimizers.schedules.CosineDecay(2e-3, epochs * len(x) // 200)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(x, y, batch_size=200, epochs=epochs, verbose=0)
    return model


def latencies(files, x):
    """Median microseconds per batch on one thread, with the models taking turns."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(file, options) for file in files]
    rounds = [
        [timeit.timeit(lambda s=s: s.run(None, {"x": x}), number=10) for s in sessions]
        for _ in range(50)
    ]
    return np.median(rounds, axis=0) * 1e5


def print_table(names, accuracy, dead, latency):
    print("| Activation | Accuracy, % | Against ReLU | Dead units, % | Latency, µs |")
    print("|---|---|---|---|---|")
    for row in np.argsort(-accuracy.mean(axis=1)):
        mean, spread = accuracy[row].mean(), accuracy[row].std(ddof=1)
        # Welch's test, as the spreads differ, at 5% over all of the comparisons together.
        p = stats.ttest_ind(accuracy[row], accuracy[0], equal_var=False).pvalue * (len(names) - 1)
        verdict = "better" if mean > accuracy[0].mean() else "worse"
        verdict = "" if row == 0 else verdict if p < 0.05 else "within noise"
        if accuracy[row].min() < FAILED_BELOW:
            verdict = f"{(accuracy[row] < FAILED_BELOW).sum()} seeds failed to train"
        cells = [f"{mean:.2f} ± {spread:.2f}", verdict, f"{dead[row].mean():.1f}"]
        print(f"| `{names[row]}` | {' | '.join(cells)} | {latency[row]:.0f} |")


def print_shares(parts, shares):
    """`shares` has an axis for the seeds, one for the layers and one for the parts."""
    print(f"\n| Mixture's shares | {' | '.join(f'`{part}`' for part in parts)} |")
    print("|---" * (len(parts) + 1) + "|")
    for number, (means, spreads) in enumerate(zip(shares.mean(0), shares.std(0), strict=True)):
        cells = [f"{mean:.2f} ± {spread:.2f}" for mean, spread in zip(means, spreads, strict=True)]
        print(f"| Layer {number + 1} | {' | '.join(cells)} |")


def mixtures_in(model):
    return [layer for layer in model.layers if isinstance(layer, kr.Mixture)]


def draw(names, accuracy, dead, latency, path):
    order = np.argsort(accuracy.mean(axis=1))
    figure = Figure(figsize=(10, 1.2 + 0.26 * len(names)), layout="constrained")
    left, middle, right = figure.subplots(1, 3, sharey=True, width_ratios=[2, 1, 1])
    rows = np.arange(len(names))
    left.axvspan(accuracy[0].min(), accuracy[0].max(), color="0.9", label="range of ReLU's seeds")
    failed = accuracy < FAILED_BELOW
    shown = np.ma.masked_array(accuracy, failed)[order]
    left.plot(shown, rows, ".", color="#1f6fb4", alpha=0.5)
    left.plot(shown.mean(axis=1), rows, "k|", markersize=11, label="mean")
    labels = [
        f"{n} ({k} failed seeds not shown)" if k else n
        for n, k in zip(names, failed.sum(1), strict=True)
    ]
    left.set_yticks(rows, np.array(labels)[order])
    left.legend(loc="upper left")
    middle.barh(rows, dead[order].mean(axis=1), color="#1f6fb4")
    right.barh(rows, latency[order], color="#1f6fb4")
    left.set(xlabel="Test accuracy, % (a dot per seed)", ylim=(-0.7, len(names) - 0.3))
    middle.set_xlabel("Dead units, %")
    right.set_xlabel("Latency, µs per batch")
    figure.savefig(path, dpi=100)


def main():
    parser = fashion_mnist.parser(__doc__, "comparison.png", epochs=10)
    parser.add_argument("--seeds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("names", nargs="*", help="activations to compare with ReLU; default: all")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("a spread needs --seeds 2 or more")
    chosen = [name for name in args.names if name != "mixture"]  # That is always tried.
    names = list(dict.fromkeys(["relu", *(chosen or kr.names())]))
    parts = names if chosen else MIXED
    names, shares = [*names, "mixture"], []
    x, y, x_test, y_test = fashion_mnist.load(args.data)
    accuracy, dead = np.zeros((2, len(names), args.seeds))
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{row}.onnx") for row in range(len(names))]
        for row, name in enumerate(names):
            for seed in range(args.seeds):
                model = train(name, parts, seed, x, y, args.epochs)
                if name == "mixture":
                    shares.append([layer.shares for layer in mixtures_in(model)])
                accuracy[row, seed] = 100 * np.mean(np.argmax(model(x_test), axis=1) == y_test)
                sites = kr.activation_stats(model, x_test, 1000).values()
                dead[row, seed] = (
                    100 * sum(s.dead * s.units for s in sites) / sum(s.units for s in sites)
                )
                print(f"{name}, seed {seed}: {accuracy[row, seed]:.2f}%", file=sys.stderr)
            to_onnx(model, files[row], x_test[:256], progress=False)
        latency = latencies(files, x_test[:256])
    print_table(names, accuracy, dead, latency)
    print_shares(parts, np.array(shares))
    draw(names, accuracy, dead, latency, args.figure)
    figure = Path(args.figure)
    kr.plot(*mixtures_in(model)).savefig(figure.with_stem(f"{figure.stem}_mixtures"))


if __name__ == "__main__":
    main()
