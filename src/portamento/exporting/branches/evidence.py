"""What is known so far, while a model's branches are looked for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from portamento.backends.export import FreeAxis
from portamento.backends.paths import Path, PathChange, Site
from portamento.backends.torch.export.hearing.runs import Hearing
from portamento.exporting.axes import Shapes
from portamento.exporting.branches.found import Branches
from portamento.model import Arrays, Case, Variation

MOST_KEPT_VALUES = 2**24  # of a case whose layers are compared too


@dataclass
class Evidence:
    hearing: Hearing
    shapes: Shapes
    axes: Sequence[FreeAxis]
    signals: set[str]
    """The inputs that hold a signal, and not lengths or a mask."""
    example: Arrays
    traced: Path
    result: Branches = field(default_factory=Branches)
    covered: set[PathChange] = field(default_factory=set)
    """What the witnesses so far do otherwise than the example."""
    asked: set[tuple[object, ...]] = field(default_factory=set)
    """Places in the code whose conditions have been looked into."""
    starts: list[tuple[str, Arrays, Path]] = field(default_factory=list)
    """Inputs that may bring out conditions which the example doesn't."""

    def news(self, path: Path) -> set[PathChange]:
        return path.changes_from(self.traced) - self.covered if path.end == "returned" else set()

    def may_serve_both(self, site: Site) -> bool:
        outcome = next((one.outcome for one in self.traced.readings if one.site == site), None)
        if not isinstance(outcome, bool):
            return False
        other = self.hearing.run(self.example, self.traced.room_for_another_way, {site: not outcome})
        return other.end == "returned" and other.gives_the_same_as(self.traced)

    def case(self, name: str, inputs: Arrays, path: Path, variation: Variation) -> Case:
        length = self.shapes.along.of(inputs) if self.shapes.along else 0
        case = Case(name, inputs, variation=variation, extreme=True, length=length)
        taken = [one.name for one in (*self.result.witnesses, *self.result.cases)]
        if name in taken:
            case = replace(case, name=f"{name} ({len(taken)})")
        return replace(case, outputs_only=path.values > MOST_KEPT_VALUES)


def conditions_in(path: Path) -> set[tuple[object, ...]]:
    return {one.site[1:] for one in path.readings if one.kind in ("comparison", "number") and not one.inputs}


def shown(site: Site) -> str:
    return f"{PurePath(site.file).name}:{site.line}" + (f" in {site.layer}" if site.layer else "")
