"""Keeping track of which value in a graph is which layer's output, as the graph is rewritten."""

import dataclasses

import onnx_ir as ir

from ..layer_map import Mark
from .annotations import value_info
from .values import RESHAPES, permutation


def of(value: ir.Value) -> list[Mark]:
    return value_info(value).marks


def forget(value: ir.Value) -> None:
    """`value` no longer holds what its layer computes."""
    of(value).clear()


def move(old: ir.Value, new: ir.Value) -> None:
    if new is not old and new.const_value is None:
        of(new).extend(of(old))
        forget(old)


def hand_back(node: ir.Node) -> None:
    """A node that only rearranges is about to go. Its input holds the same numbers."""
    source, marked = node.inputs[0] if node.inputs else None, of(node.outputs[0])
    if source is None or source.const_value is not None:
        return
    for mark in marked:
        if node.op_type == "Transpose":
            perm = permutation(node)
            moved = tuple(perm[axis] for axis in mark.perm or range(len(perm)))
            of(source).append(dataclasses.replace(mark, perm=moved))
        elif node.op_type == "Identity":
            of(source).append(mark)
        elif node.op_type in RESHAPES and not mark.perm:
            of(source).append(dataclasses.replace(mark, reshaped=True))


def cut(old: ir.Value, new: ir.Value, axis: int, start: int, stop: int) -> None:
    """`new` is that slice of `old`, and takes its place."""
    for mark in of(old):
        if not mark.reshaped and not mark.cut:
            place = mark.perm.index(axis) if mark.perm else axis
            of(new).append(dataclasses.replace(mark, cut=(place, start, stop)))
    forget(old)
