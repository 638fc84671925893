"""Drawing activations and their derivatives."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from ..activations import registry
from ..activations.gated import Gated
from ..activations.layers import RReLU, TRec
from ..activations.trainable import TrainableRectifier
from .identify import name_of

_VALUE, _DERIVATIVE, _TRAINING = "#1f6fb4", "#e07b00", "#2a9d5c"


def plot(*activations: Any, limits: tuple[float, float] = (-4.0, 4.0)) -> Any:
    """A matplotlib figure with one panel per activation: a name, a layer or a function.

    With none, it draws the whole family. A layer with one weight per channel gets a line for each,
    and a gated unit is drawn against its gate, at a value of 1.
    """
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plot needs matplotlib: pip install matplotlib") from error
    if not -math.inf < limits[0] < limits[1] < math.inf:
        raise ValueError(f"`limits` must be two finite numbers in order. Received: limits={limits}")

    items = keras.tree.flatten(list(activations)) or registry.names()
    functions = [item if callable(item) else registry.get(item) for item in items]
    functions = [f.activation if isinstance(f, Gated) else f for f in functions]
    columns = min(len(items), 6 if len(items) % 6 == 0 else 5)
    rows = math.ceil(len(items) / columns)
    size = (max(2.3 * columns, 5), 2 * rows + 0.4) if rows > 1 else (max(2.6 * columns, 5), 3.2)
    figure = pyplot.figure(figsize=size, layout="constrained")
    x = np.linspace(*limits, 801, dtype="float32")
    for index, (item, function) in enumerate(zip(items, functions, strict=True)):
        axes = figure.add_subplot(rows, columns, index + 1)
        own_name = getattr(item, "__name__", None) or getattr(item, "name", "")
        own_name = (
            f"{type(item).__name__}, against its gate" if isinstance(item, Gated) else own_name
        )
        axes.set_title(
            item if isinstance(item, str) else name_of(item) or own_name, parse_math=False
        )
        _draw_panel(axes, x, function)
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _draw_panel(axes: Any, x: np.ndarray, function: Callable[..., Any]) -> None:
    axes.axhline(0, color="0.85", linewidth=0.8, zorder=0)
    axes.axvline(0, color="0.85", linewidth=0.8, zorder=0)
    axes.set_xlim(x[0], x[-1])
    axes.spines[["top", "right"]].set_visible(False)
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
    axes.plot(x, y, color=_VALUE, label="value")
    middles = (x[1:] + x[:-1]) / 2
    axes.plot(middles, slope, "--", color=_DERIVATIVE, linewidth=1.2, label="derivative")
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


def _with_slope(x: np.ndarray, y: Any) -> tuple[np.ndarray, np.ndarray]:
    y = ops.convert_to_numpy(y).astype(float)
    slope = np.diff(y, axis=0) / np.diff(x)[:, None]
    # At a jump the difference quotient towers over both of its neighbours. Leave a gap there.
    size = np.pad(np.abs(slope), ((1, 1), (0, 0)), "edge")
    jump = size[1:-1] > 3 * np.maximum(size[:-2], size[2:]) + 0.1
    slope[jump] = y[1:][jump] = np.nan
    return y, slope
