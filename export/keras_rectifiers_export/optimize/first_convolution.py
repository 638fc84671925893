"""Reading a channels-last photo without transposing it.

Its rows are those of a one-channel image that is three times as wide, so a kernel and a stride
that are three times as wide give the same convolution.
"""

import math
from collections import Counter

import numpy as np
import onnx_ir as ir

from ..graph import edit
from ..graph.builder import Builder
from ..graph.passes import Run
from ..graph.values import constant, dims, live_nodes, made_by, only_reader, operands

_MOST_CHANNELS = 4  # With more, the blocked kernels gain more than the transpose costs.
_FEWEST_PIXELS = 128 * 128  # Below this, the transpose takes a few microseconds.


def read_photos_in_place(model: ir.Model, run: Run) -> Counter[str]:
    done: Counter[str] = Counter()
    for conv in live_nodes(model, "Conv") if run.cpu else ():
        x, kernel = operands(conv)[0], constant(conv.inputs[1])
        transpose, settings = made_by(x, "Transpose"), conv.attributes
        if transpose is None or kernel is None or not only_reader(x) or "auto_pad" in settings:
            continue
        source = operands(transpose)[0]
        if (
            list(transpose.attributes.get_ints("perm") or ()) != [0, 3, 1, 2]
            or source.shape is None
        ):
            continue
        sizes = [n for n in dims(source)[1:] if isinstance(n, int)]
        plain = (
            settings.get_int("group", 1) == 1 and max(settings.get_ints("dilations") or [1]) == 1
        )
        if (
            not plain
            or len(sizes) < 3
            or sizes[2] > _MOST_CHANNELS
            or math.prod(sizes[:2]) < _FEWEST_PIXELS
        ):
            continue
        height, width, channels = sizes
        for name, default in (("strides", [1, 1]), ("pads", [0] * 4)):
            values = np.reshape(settings.get_ints(name) or default, (-1, 2)) * (1, channels)
            settings.add(ir.AttrInt64s(name, values.ravel().tolist()))
        op = Builder.before(conv)
        edit.set_input(
            conv,
            1,
            op.value(np.moveaxis(kernel, 1, -1).reshape(len(kernel), 1, kernel.shape[2], -1)),
        )
        edit.set_input(conv, 0, op.Reshape(source, [0, 1, height, width * channels]))
        done["transposes removed"] += 1
    return done
