"""A named step over a whole graph, and what the steps of one export share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from .annotations import node_info


@dataclass
class Run:
    """
    Attributes:
        changes: By the name of a pass, how often it did each thing.
        declined: Why each rewrite that a user might expect didn't apply.
        notes: What the report should say.
    """

    optimize_for: str
    dtype: str | None = None
    changes: dict[str, Counter[str]] = field(default_factory=dict)
    declined: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_for_cpu(self) -> bool:
        return self.optimize_for in ("cpu", "throughput")

    @property
    def cpu(self) -> bool:
        """Whether to use the CPU's fast forms, which count on float32's range and kernels."""
        return self.is_for_cpu and self.dtype in (None, "float32")

    def decline(self, node: ir.Node, reason: str) -> None:
        layer = node_info(node).layer
        sentence = f"In {layer!r}, {reason}." if layer else f"In the model's own code, {reason}."
        if sentence not in self.declined:
            self.declined.append(sentence)


@dataclass
class Pass(ir.passes.InPlacePass):
    """`rewrite` changes a model in place, and counts what it did."""

    name: str
    rewrite: Callable[[ir.Model, Run], Counter[str]]
    run: Run

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        done = self.rewrite(model, self.run)
        self.run.changes.setdefault(self.name, Counter()).update(done)
        return ir.passes.PassResult(model, modified=bool(done))
