"""Keeping track of which value in a graph is which layer's output, as the graph is rewritten."""

import dataclasses

import onnx_ir as ir

from ..layer_map import View
from .values import RESHAPES, permutation


def of(value: ir.Value) -> list[View]:
    return value.meta.setdefault("marks", [])


def forget(value: ir.Value) -> None:
    """`value` no longer holds what its layer computes."""
    of(value).clear()


def move(old: ir.Value, new: ir.Value) -> None:
    if new is not old and new.const_value is None:
        of(new).extend(of(old))
        forget(old)


def hand_back(node: ir.Node) -> None:
    """A node that only rearranges is about to go. Its input holds the same numbers."""
    source, views = node.inputs[0] if node.inputs else None, of(node.outputs[0])
    if source is None or source.const_value is not None:
        return
    for view in views:
        if node.op_type == "Transpose":
            perm = permutation(node)
            moved = tuple(perm[axis] for axis in view.perm or range(len(perm)))
            of(source).append(dataclasses.replace(view, perm=moved))
        elif node.op_type == "Identity":
            of(source).append(view)
        elif node.op_type in RESHAPES and not view.perm:
            of(source).append(dataclasses.replace(view, reshaped=True))


def cut(old: ir.Value, new: ir.Value, axis: int, start: int, stop: int) -> None:
    """`new` is that slice of `old`, and takes its place."""
    for view in of(old):
        if not view.reshaped and not view.cut:
            place = view.perm.index(axis) if view.perm else axis
            of(new).append(dataclasses.replace(view, cut=(place, start, stop)))
    forget(old)
