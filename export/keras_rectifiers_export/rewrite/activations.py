"""Replacing each activation whose constants are scalars by its best form."""

import dataclasses
from collections import Counter

import onnx_ir as ir

from . import forms
from .graphs import Builder, replace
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
                if not _is_final(found, formula, cpu):
                    y = forms.emit(Builder(node), x, found, model.opset_imports[""], cpu)
                    replace(node.outputs[0], y)
                    done[found.kind] += 1
                break
    return done


def _keep_accuracy_near_zero(found: Activation, formula: Formula) -> Activation:
    """At alpha = 1, CELU is ELU computed with expm1, which arrives here as a Tanh."""
    through_tanh = any(op_type == "Tanh" for op_type, _, _ in formula.steps)
    if found.kind == "elu" and found.parameters == (1,) and through_tanh:
        return dataclasses.replace(found, kind="celu")
    return found


def _is_final(found: Activation, formula: Formula, cpu: bool) -> bool:
    """Whether the formula is one native op that no form improves on."""
    slow = formula.steps[0][0] == "Max" or (cpu and found.kind in ("elu", "softplus"))
    return len(formula.steps) == 1 and not slow
