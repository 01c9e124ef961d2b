"""What is learned while a folder is read, besides its config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portamento.model import Assumption, Divergence, Stated
from portamento.model.model import Use


@dataclass
class Remarks:
    """A fault in a small file doesn't stop the reading: the folder can still be copied, compared and mended."""

    notes: list[str] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    stated: list[Stated] = field(default_factory=list)
    obstacles: list[tuple[str, ...]] = field(default_factory=list)
    defects: list[Divergence] = field(default_factory=list)
    default_ids: bool = False
    """The files state only WhisperConfig's start and end, which are not this vocabulary's."""

    def read(self, path: Path, settings: Mapping[str, Any], use_of: Callable[[str, Any], Use]) -> None:
        self.files.append(path)
        self.stated += [Stated(path.name, key, value, use_of(key, value)) for key, value in settings.items()]

    def obstacle(self, problem: str, *advice: str) -> None:
        """Only transformers can run it as it is."""
        self.obstacles.append((problem, *advice))

    def flaw(self, layer: str, cause: str, problem: str, fix: str) -> None:
        """transformers will go wrong. `problem` names no folder, so that a copy is found to have the same flaw."""
        self.defects.append(Divergence(layer, cause, fix, (f"{problem}.",)))

    def defect(self, layer: str, cause: str, problem: str, fix: str) -> None:
        """A flaw that also leaves in doubt what another runtime should do."""
        self.flaw(layer, cause, problem, fix)
        self.obstacle(problem, fix)
        self.notes.append(f"{problem}. {fix}")
