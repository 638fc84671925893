"""Folding an upsampling into the convolution after it.

Neighbouring taps of the kernel read copies of one pixel, so their weights can be added up. That
is a transposed convolution of the small image: for 3×3 after doubling, 4 products in place of 9.
"""

import functools
from collections import Counter

import numpy as np
import onnx_ir as ir

from ..graph import edit, shapes
from ..graph.builder import Builder
from ..graph.passes import Run
from ..graph.values import dims, live_nodes, only_reader
from .convolutions import Convolution, channel_parts, convolution_of, upsampling_of

_FEWEST_CHANNELS = 16  # With fewer, spreading the results costs more than the products saved.


def fold_upsampling(model: ir.Model, run: Run) -> Counter[str]:
    done: Counter[str] = Counter()
    for node in live_nodes(model, "Conv") if run.cpu else ():
        conv = convolution_of(node)
        if conv is None or conv.strides != (1, 1) or conv.groups != 1:
            continue
        if conv.x.dtype != ir.DataType.FLOAT or not only_reader(conv.x):
            continue
        if (np.array(conv.pads) >= conv.kernel.shape[2:] * 2).any():
            continue
        parts = channel_parts(conv.x)
        folded = [
            (x, channels)
            for x, channels in parts
            if upsampling_of(x) and conv.kernel[:, channels].shape[1] >= _FEWEST_CHANNELS
        ]
        if not folded:
            continue
        op, bias, terms = Builder.before(node), conv.bias, []
        if others := [part for part in parts if part not in folded]:
            images = [x for x, _ in others]
            kernel = np.concatenate([conv.kernel[:, channels] for _, channels in others], axis=1)
            joined = op.Concat(*images, axis=1) if len(images) > 1 else images[0]
            terms.append(op.Conv(joined, kernel, bias, pads=list(conv.pads)))
        for x, channels in folded:
            terms.append(_transposed(op, conv, x, channels, None if terms else bias))
        for term in terms:
            shapes.refine(term, dims(node.outputs[0]))
        edit.replace(node.outputs[0], functools.reduce(op.Add, terms))
        done["upsamplings folded"] += len(folded)
    return done


def _transposed(
    op: Builder, conv: Convolution, x: ir.Value, channels: slice, bias: np.ndarray | None
) -> ir.Value:
    found = upsampling_of(x)
    assert found is not None
    small, factors = found
    flipped = conv.kernel[:, channels, ::-1, ::-1].swapaxes(0, 1).astype(float)
    height, width = flipped.shape[2:]
    kernel = np.zeros((*flipped.shape[:2], height + factors[0] - 1, width + factors[1] - 1))
    for down, right in np.ndindex(*factors):
        kernel[..., down : down + height, right : right + width] += flipped
    pads = np.array([height, width] * 2) - 1 - conv.pads
    inputs = [small, kernel.astype("float32"), *([] if bias is None else [bias])]
    return op.ConvTranspose(*inputs, strides=factors.tolist(), pads=pads.tolist())
