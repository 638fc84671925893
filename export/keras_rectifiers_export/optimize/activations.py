"""Replacing each activation whose constants are scalars by its best form."""

import dataclasses
from collections import Counter

import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.edit import replace
from . import activation_forms
from .layout import follows_convolution, takes_a_scale
from .recognize import Activation, recognize
from .regions import Formula, Regions


def rewrite_activations(model: ir.Model, cpu: bool) -> Counter[str]:
    done: Counter[str] = Counter()
    for graph in list(model.graphs()):
        regions = Regions(graph)
        # From the outputs up, so that a whole formula is tried before its parts.
        for node in reversed(list(graph)):
            for x, formula in regions.ending_at(node.outputs[0]) if node.graph else ():
                if (found := recognize(formula)) is None:
                    continue
                found = _keep_accuracy_near_zero(found, formula) if cpu else found
                op = Builder.before(node)
                if not _is_final(found, formula, x, cpu) and (
                    y := activation_forms.emit(op, x, found, cpu)
                ):
                    replace(node.outputs[0], y)
                    done[found.kind] += 1
                break
    return done


def _keep_accuracy_near_zero(found: Activation, formula: Formula) -> Activation:
    """TensorFlow's Elu is eˣ − 1 as it rounds. A formula with expm1 does better, and stays so."""
    is_accurate = any(op_type in ("Expm1", "Tanh") for op_type, _, _ in formula.steps)
    return dataclasses.replace(found, accurate=is_accurate and found.kind in ("elu", "celu"))


def _is_final(found: Activation, formula: Formula, x: ir.Value, cpu: bool) -> bool:
    """Whether the formula is one native op that no form improves on."""
    slow = cpu and (
        found.kind in ("elu", "softplus")
        or (found.kind == "leaky_relu" and follows_convolution(x) and takes_a_scale(x))
    )
    return len(formula.steps) == 1 and not slow and formula.steps[0][0] != "Max"
