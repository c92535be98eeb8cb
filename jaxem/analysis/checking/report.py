"""What `check_model` returns."""

import textwrap
from dataclasses import dataclass
from typing import NamedTuple


class Finding(NamedTuple):
    """Something about a model: its kind, an explanation, and whether it is a fault and not only a note."""

    kind: str
    message: str
    fault: bool = True

    def __str__(self) -> str:
        return f"{'Fault' if self.fault else 'Note'} ({self.kind}): {self.message}"


@dataclass(frozen=True, repr=False)
class Report:
    """A model's faults, and notes that are none. It is true if the model is sound."""

    findings: tuple[Finding, ...]
    notes: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether no fault was found."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [textwrap.fill(str(each), 100, subsequent_indent="  ") for each in (*self.findings, *self.notes)]
        return "\n".join(["The model passed every check."] * self.ok + lines)
