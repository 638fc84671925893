"""What an export or a check found."""

import dataclasses
import json
import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A size is a number, the name of a dynamic axis, or None if unknown."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: str

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.name} [{sizes}] {self.dtype}"


@dataclass
class Report:
    """The result of comparing a file with its Keras model. Print it for a summary."""

    path: str
    format: str
    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    dtype: str | None = None
    opset: int | None = None
    cases: list[str] = field(default_factory=list)
    max_abs_error: float = 0.0
    max_scaled_error: float = 0.0
    distance_from_original: float | None = None
    inconclusive: bool = False
    failures: list[str] = field(default_factory=list)
    rewrites: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_json(self) -> str:
        """Every field and `passed`. JSON has no infinity, so an infinite error is null."""
        fields = {"passed": self.passed} | dataclasses.asdict(self)
        for key, value in fields.items():
            if isinstance(value, float) and not math.isfinite(value):
                fields[key] = None
        return json.dumps(fields, indent=2)

    def __str__(self) -> str:
        verdict = "FAILED" if self.failures else "INCONCLUSIVE" if self.inconclusive else "Verified"
        details = [self.format, f"opset {self.opset}" if self.opset else None, self.dtype]
        rows = [("input", str(tensor)) for tensor in self.inputs]
        rows += [("output", str(tensor)) for tensor in self.outputs]
        if self.rewrites:
            rows.append(("rewrote", ", ".join(f"{k} ×{n}" for k, n in self.rewrites.items())))
        if self.cases:
            rows.append(("checked", ", ".join(self.cases)))
            scaled = f"{self.max_scaled_error:.1e} of the output's scale"
            rows.append(("error", f"{self.max_abs_error:.1e} on ordinary inputs, {scaled}"))
        rows += [("note", note) for note in self.notes]
        rows += [("failure", failure) for failure in self.failures]
        lines = [f"{verdict}: {self.path} ({', '.join(filter(None, details))})"]
        lines += [f"  {label:8} {text}" for label, text in rows]
        return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name can't steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
