"""Whether a conversion goes through a framework's exporter, and the model that it then starts from."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portamento.conversion.gather import Opened
from portamento.errors import PortamentoError
from portamento.model import Artifact
from portamento.recipes.ledger import Entry, SourcePart
from portamento.sources.user_code import class_named


@dataclass(frozen=True)
class ExportSource:
    reference: Artifact
    """What every candidate is held to."""
    graph: Path | None = None
    """If it is a file of the target's own already, whose precision is all that changes."""
    opened: Sequence[Opened] = ()
    ledger: list[Entry] = field(default_factory=list)
    parts: list[SourcePart] = field(default_factory=list)
    copies: dict[str, Path] = field(default_factory=dict)
    """The files that go along, by their names in the output."""
    texts: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    forward: Callable[..., Any] | None = None
    """How its family calls the network, where that isn't by its own `forward`."""


def is_live(source: Any) -> bool:
    return not isinstance(source, (str, os.PathLike))


def is_code(sources: Sequence[Any]) -> bool:
    """A live module or the user's class, for which no family has a builder."""
    code = [one for one in sources if is_live(one) or class_named(one)]
    if code and len(sources) > 1:
        raise PortamentoError(
            f"one module is exported at a time, and {len(sources)} sources were given",
            "Write a module that holds them all, or export each by itself.",
        )
    return bool(code)
