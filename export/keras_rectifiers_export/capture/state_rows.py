"""Tracing stateful recurrent layers for another batch size than they were built for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from keras_rectifiers import keras_private

from .sources import Source


class StateRows:
    """Stand-ins for the layers' variables, whose rows are the real ones repeated or cut."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._stand_ins: dict[tuple[int, int | None], Any] = {}

    @contextlib.contextmanager
    def resized(self, rows: int | None) -> Iterator[None]:
        """Inside the block, each state has this many rows, or with None, any number."""
        with contextlib.ExitStack() as restore:
            if rows != self._source.stateful_batch:
                for layer in self._source.stateful_layers:
                    states = tree.map_structure(lambda x: self._stand_in(x, rows), layer.states)
                    restore.enter_context(keras_private.with_states(layer, states))
            yield

    def _stand_in(self, variable: Any, rows: int | None) -> Any:
        key = (id(variable), rows)
        if key not in self._stand_ins:
            with tf.init_scope():
                value = np.asarray(variable.numpy())
                start = value if rows is None else np.resize(value, (rows, *value.shape[1:]))
                shape = (rows, *value.shape[1:])
                self._stand_ins[key] = tf.Variable(start, trainable=False, shape=shape)
        return self._stand_ins[key]
