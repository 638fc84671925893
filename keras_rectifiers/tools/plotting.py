"""Drawing activations and their derivatives."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from ..activations import registry
from ..activations.gated import Gated
from ..activations.layers import RReLU, TopK, TRec
from ..activations.trainable import TrainableRectifier
from .identify import name_of
from .stats import Stats

_VALUE, _DERIVATIVE, _TRAINING = "#1f6fb4", "#e07b00", "#2a9d5c"


def plot(*activations: Any, limits: tuple[float, float] = (-4.0, 4.0)) -> Any:
    """A matplotlib figure with one panel per activation: a name, a layer or a function.

    With none, it draws the whole family. A layer with one weight per channel is drawn as the range
    and the median over its channels, and a gated unit against its gate, at a value of 1.

    Given the result of `activation_stats`, it draws each site's firing rates instead.
    """
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plot needs matplotlib: pip install matplotlib") from error
    if not -math.inf < limits[0] < limits[1] < math.inf:
        raise ValueError(f"`limits` must be two finite numbers in order. Received: limits={limits}")

    if any(isinstance(item, Stats) for item in activations):
        if len(activations) > 1 or not activations[0]:
            raise ValueError("Plot statistics on their own, and with at least one measured site.")
        return _plot_firing(pyplot, activations[0])
    items = keras.tree.flatten(list(activations)) or registry.names()
    functions = [item if callable(item) else registry.get(item) for item in items]
    functions = [f.activation if isinstance(f, Gated) else f for f in functions]
    if any(isinstance(function, TopK) for function in functions):
        raise ValueError(
            "TopK has no curve, as each output depends on the other inputs. Draw how often its "
            "units fire with plot(activation_stats(model, data))."
        )
    figure, panels = _grid(pyplot, len(items))
    x = np.linspace(*limits, 801, dtype="float32")
    for axes, item, function in zip(panels, items, functions, strict=True):
        own_name = getattr(item, "__name__", None) or getattr(item, "name", "")
        own_name = (
            f"{type(item).__name__}, against its gate" if isinstance(item, Gated) else own_name
        )
        axes.set_title(
            item if isinstance(item, str) else name_of(item) or own_name, parse_math=False
        )
        _draw_panel(axes, x, function)
    return _with_legend(figure)


def _grid(pyplot: Any, count: int) -> tuple[Any, list[Any]]:
    columns = min(count, 6 if count % 6 == 0 else 5)
    rows = math.ceil(count / columns)
    size = (max(2.3 * columns, 5), 2 * rows + 0.4) if rows > 1 else (max(2.6 * columns, 5), 3.2)
    figure = pyplot.figure(figsize=size, layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _with_legend(figure: Any) -> Any:
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _plot_firing(pyplot: Any, stats: Stats) -> Any:
    """A histogram for each site, on a log scale. Dead units have a bar of their own to its left."""
    figure, panels = _grid(pyplot, len(stats))
    rarest = min(site.firing[site.firing > 0].min(initial=0.1) for site in stats.values())
    decades = math.ceil(-math.log10(rarest))
    ticks = range(0, -decades - 1, -math.ceil(decades / 3))
    dead_at, bins = -1.3 * decades, np.linspace(-decades, 0, 21)
    for axes, (path, site) in zip(panels, stats.items(), strict=True):
        alive = site.firing[site.firing > 0]
        axes.hist(np.log10(alive), bins, color=_VALUE)
        axes.bar(dead_at, site.units - alive.size, decades / 12, color=_DERIVATIVE)
        axes.set_xticks([dead_at, *ticks], ["dead", *(f"{100 * 10.0**t:g}%" for t in ticks)])
        axes.tick_params(labelsize=8)
        axes.yaxis.get_major_locator().set_params(integer=True, nbins=5)
        name = path if path.isprintable() else repr(path)
        name = name if len(name) <= 30 else f"{name[:14]}…{name[-15:]}"
        title = f"{name}\n{site.activation}, {site.dead:.1%} dead"
        axes.set_title(title, parse_math=False, fontsize=9)
    figure.supxlabel("Share of a unit's outputs that were active", fontsize=10)
    figure.supylabel("Units", fontsize=10)
    return figure


def _draw_panel(axes: Any, x: np.ndarray, function: Callable[..., Any]) -> None:
    axes.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    axes.axvline(0, color="0.85", linewidth=0.8, zorder=0)
    axes.set_xlim(x[0], x[-1])
    width = 1
    if isinstance(function, TrainableRectifier):
        # A copy, so that drawing never builds the user's layer.
        weights = function.get_weights()
        width = weights[0].size if weights else 1
        copy = type(function).from_config(function.get_config() | {"axis": -1, "channels": width})
        copy.set_weights([w.reshape(width) for w in weights] or copy.get_weights())
        function = copy
    column = ops.convert_to_tensor(np.repeat(x[:, None], width, axis=1))
    y, slope = _with_slope(x, function(column))
    middles = (x[1:] + x[:-1]) / 2
    _draw_channels(axes, x, y, color=_VALUE, label="value")
    dashed = {"linestyle": "--", "linewidth": 1.2}
    _draw_channels(axes, middles, slope, color=_DERIVATIVE, label="derivative", **dashed)
    if isinstance(function, RReLU):
        left, bounds = x[x <= 0], (function.lower, function.upper)
        band = {"color": _TRAINING, "alpha": 0.35, "linewidth": 0}
        axes.fill_between(left, *np.outer(bounds, left), label="in training", **band)
        axes.fill_between(left, *bounds, **band)
    if isinstance(function, TRec) and not function.keep_threshold:
        y, slope = _with_slope(x, function(column, training=True))
        beneath = {"color": _TRAINING, "alpha": 0.35, "linewidth": 5, "zorder": 1}
        axes.plot(x, y, label="in training", **beneath)
        axes.plot(middles, slope, **beneath)


def _draw_channels(axes: Any, x: np.ndarray, y: np.ndarray, color: str, **style: Any) -> None:
    """The median over the columns of y, and if there are several, their range."""
    known = np.ma.masked_invalid(y)  # One channel's jump leaves no gap in the others.
    axes.plot(x, np.ma.median(known, axis=1).filled(np.nan), color=color, **style)
    if y.shape[1] > 1:
        band = {"color": color, "alpha": 0.2, "linewidth": 0}
        label = "range over channels" if color == _VALUE else None
        axes.fill_between(x, known.min(axis=1), known.max(axis=1), label=label, **band)


def _with_slope(x: np.ndarray, y: Any) -> tuple[np.ndarray, np.ndarray]:
    y = ops.convert_to_numpy(y).astype(float)
    slope = np.diff(y, axis=0) / np.diff(x)[:, None]
    # At a jump the difference quotient towers over both of its neighbours. Leave a gap there.
    size = np.pad(np.abs(slope), ((1, 1), (0, 0)), "edge")
    jump = size[1:-1] > 3 * np.maximum(size[:-2], size[2:]) + 0.1
    slope[jump] = y[1:][jump] = np.nan
    return y, slope
