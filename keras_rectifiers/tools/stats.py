"""What each activation of a model does on some data."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from .inspection import intercept
from .sites import Site, find_sites

_NOT_PER_UNIT = {"softmax", "log_softmax", "sparsemax", "glu"}


@dataclass(frozen=True)
class SiteStats:
    """A unit is a channel. It is active where its output exceeds the activation's value at 0.

    Attributes:
        dead: The share of units that were never active.
        sparsity: The share of outputs that were exactly 0.
    """

    activation: str
    units: int
    dead: float
    sparsity: float
    mean: float
    std: float


class Stats(dict[str, SiteStats]):
    """`SiteStats` by the path of the site. Print it for a table."""

    def __str__(self) -> str:
        rows = [("site", "activation", "units", "dead", "sparsity", "mean", "std")]
        for path, s in self.items():
            numbers = (f"{s.dead:.1%}", f"{s.sparsity:.1%}", f"{s.mean:.3g}", f"{s.std:.3g}")
            rows.append(
                (path if path.isprintable() else repr(path), s.activation, str(s.units), *numbers)
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{{:{side}{width}}}" for side, width in zip("<<>>>>>", widths, strict=True)]
        return "\n".join("  ".join(formats).format(*row) for row in rows)


def activation_stats(model: Any, data: Any, batch_size: int = 128) -> Stats:
    """Run `model` at inference over `data`, a batch at a time, and sum up each activation.

    `data` is an array, a list or dict of arrays, or batches: a `tf.data` dataset, a
    `keras.utils.PyDataset` or another iterable, of inputs or of `(inputs, labels)`.
    Masked steps don't count. Activations inside an RNN or in a layer's own code are left out.
    """
    sites = [
        site
        for site in find_sites(model)
        if site.role != "code" and not site.recurrent and site.name not in _NOT_PER_UNIT
    ]
    if not sites:
        raise ValueError(f"The model {model.name!r} has no activation layer or `activation=`.")
    if isinstance(data, tuple) and len(getattr(model, "inputs", ())) == 1:
        data = data[0]  # Inputs and labels, as for `validation_data`.
    tallies = {id(site.layer): _Tally(site) for site in sites}

    def around(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        tally = tallies[id(layer)]
        activation = call if tally.site.role == "layer" else layer.activation
        # The layer's class, not the layer: a shared activation would count this call too.
        if isinstance(activation, keras.layers.Layer):
            activation = type(activation).call.__get__(activation)
        rest = activation(ops.zeros_like(outputs[:1]))
        tally.add(outputs, rest, getattr(args[0], "_keras_mask", None) if args else None)
        return outputs

    with intercept([site.layer for site in sites], around):
        for batch in _batches(data, batch_size):
            model(batch, training=False)
    stats = Stats()
    for tally in tallies.values():
        if tally.count:
            path = tally.site.path
            while path in stats:  # Only a functional model demands unique names.
                path += "'"
            stats[path] = tally.result()
    if not stats:
        raise ValueError("`data` holds no examples. A generator can only be read once.")
    return stats


class ActivationStatsLogger(keras.callbacks.Callback):
    """Adds `activation_stats(model, data)` to each epoch's logs, as "site/dead" and so on.

    List it before the callbacks that should see the figures, such as CSVLogger or TensorBoard.
    """

    def __init__(self, data: Any, batch_size: int = 128) -> None:
        super().__init__()
        self.data, self.batch_size = data, batch_size

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for path, stats in activation_stats(self.model, self.data, self.batch_size).items():
            figures = dataclasses.asdict(stats)
            logs.update(
                {f"{path}/{key}": figures[key] for key in ("dead", "sparsity", "mean", "std")}
            )


class _Tally:
    """Running totals for one site."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.count = self.zeros = 0
        self.mean = self.squares = 0.0
        self.alive: dict[int, np.ndarray] = {}  # By width, as a shared layer can see several.

    def add(self, outputs: Any, rest: Any, mask: Any) -> None:
        y, rest = (ops.convert_to_numpy(x).astype(float) for x in (outputs, rest))
        active = y > rest
        layout = getattr(self.site.layer, "data_format", keras.config.image_data_format())
        if y.ndim > 2 and layout == "channels_first" and not hasattr(self.site.layer, "units"):
            y, active = np.moveaxis(y, 1, -1), np.moveaxis(active, 1, -1)
        if mask is not None and getattr(self.site.layer, "supports_masking", False):
            keep = ops.convert_to_numpy(mask).astype(bool)
            y, active = y[keep], active[keep]
        if not y.size:
            return
        width = y.shape[-1] if y.ndim > 1 else 1
        self.alive[width] = self.alive.get(width, False) | active.reshape(-1, width).any(axis=0)
        # Chan's update: a sum of squares would lose the spread under a large mean.
        total, step = self.count + y.size, y.mean() - self.mean
        self.squares += y.var() * y.size + step**2 * self.count * y.size / total
        self.mean += step * y.size / total
        self.zeros += int((y == 0).sum())
        self.count = total

    def result(self) -> SiteStats:
        alive = np.concatenate(list(self.alive.values()))
        std = float(np.sqrt(self.squares / self.count))
        dead, sparsity = float((~alive).mean()), self.zeros / self.count
        return SiteStats(self.site.name, alive.size, dead, sparsity, float(self.mean), std)


def _batches(data: Any, batch_size: int) -> Iterator[Any]:
    if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"`batch_size` must be at least 1. Received: batch_size={batch_size!r}")
    if hasattr(data, "to_numpy"):  # A pandas table.
        data = data.to_numpy()
    if hasattr(data, "shape") or isinstance(data, list | tuple | dict):
        lengths = {array.shape[0] if np.ndim(array) else None for array in tree.flatten(data)}
        if len(lengths) != 1 or None in lengths:
            raise ValueError(
                "`data` must be one array per input of the model, all with the same number of "
                f"examples. Received lengths: {lengths}"
            )
        for start in range(0, lengths.pop() or 0, batch_size):
            yield tree.map_structure(lambda array, i=start: array[i : i + batch_size], data)
        return
    if isinstance(data, keras.utils.PyDataset):
        data = map(data.__getitem__, range(len(data)))
    for batch in data:
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        yield tree.map_structure(lambda x: x if ops.is_tensor(x) else np.asarray(x), inputs)
