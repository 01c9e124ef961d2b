"""What a conversion returns. The field names are the JSON keys."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from portamento.conversion.exported import Export
from portamento.measure.sensitivity import Choice
from portamento.model import Divergence
from portamento.recipes.ledger import Entry, SourcePart
from portamento.verification.verdict import Verdict


@dataclass
class Conversion(Verdict):
    target: str = ""
    quantisation: Choice | None = None
    output: Path | None = None
    """None if the port failed, and so was not kept."""
    usage: str = ""
    """A line of code that loads the output. Empty if there is no output, or no one line does."""
    ledger: list[Entry] = field(default_factory=list)
    parts: list[SourcePart] = field(default_factory=list)
    """What became of the source's files, metadata and settings. The notes name those that were left out."""
    export: Export | None = None
    """How it went through the framework's own exporters. None where a family's builder wrote it."""

    def adopt(self, verdict: Verdict) -> None:
        """Take over what verifying the written files found, beside what planning and writing did."""
        weights, assumptions, notes = self.levels.weights, self.assumptions, self.notes
        for name in (one.name for one in fields(Verdict)):
            setattr(self, name, getattr(verdict, name))
        self.assumptions = assumptions
        self.notes = list(dict.fromkeys([*notes, *verdict.notes]))
        if self.levels.weights == "not_run":
            self.levels.weights = weights

    def fail_on_cost(self, choice: Choice, scheme: str = "int8") -> None:
        flag = "--dtype" if scheme == "float16" else "--quantize"
        reachable = (
            f"With {choice.share:.0%} of the {choice.of} in {scheme}, the least cost found is {choice.cost:.2%}."
        )
        fix = f"Accept that with --budget {choice.cost * 1.1:.2g}, or leave {flag} out."
        evidence = (reachable, f"The budget is {100 * choice.budget:.3g}%.")
        self.fail("task", Divergence("output", "cost over budget", fix, evidence))
