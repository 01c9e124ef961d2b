"""What a search for branches came to."""

from dataclasses import dataclass, field

from portamento.backends.paths import Site
from portamento.model import Arrays, Case


@dataclass(frozen=True)
class Branch:
    site: Site
    on: str
    """`its length`, `its batch` or `its input's values`."""
    witnesses: tuple[Case, ...] = ()
    """Inputs on its other side, the nearest first. There are none if that can't be reached, or is too long to run."""
    beyond: tuple[str, Arrays] | None = None
    """If it is too long: the first such size in words, and inputs that have its shapes."""
    degenerate: bool = False
    """Only the least length takes the other side, where the model's own rounding may decide its outputs."""
    may_serve_both: bool = False
    """The other side gives the same on the example too, as `if missing > 0: pad(x, missing)` does."""

    @property
    def line(self) -> tuple[str, int]:
        return self.site.file, self.site.line


@dataclass
class Branches:
    found: list[Branch] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    """At sizes where exporters go wrong by themselves, such as the least."""
    most: dict[str, int] = field(default_factory=dict)
    """By the name of an axis."""
    notes: list[str] = field(default_factory=list)
    blamed: list[Branch] = field(default_factory=list)
    """Those that a candidate was wrong at."""

    @property
    def witnesses(self) -> list[Case]:
        return [case for branch in self.found for case in branch.witnesses]
