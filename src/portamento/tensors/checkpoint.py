"""Named tensors, and whatever else their file holds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portamento.tensors.tensor import Tensor, Tensors


@dataclass(eq=False, repr=False)
class Checkpoint(Mapping[str, Tensor]):
    """A mapping from names to lazy tensors. Keys of nested containers are joined with dots."""

    tensors: Tensors
    format: str
    path: Path
    settings: dict[str, Any] = field(default_factory=dict)
    """Everything that isn't a tensor, as plain nested data."""
    groups: frozenset[str] = frozenset()
    """Top-level keys that hold a container, as opposed to first parts of dotted names."""
    files: tuple[Path, ...] = ()
    """Shards and external data, where the values aren't in `path` itself."""
    metadata: dict[str, str] = field(default_factory=dict)
    """The texts that its author stored by name, in a container that has a place for such. They are settings too."""
    named_by_folder: bool = False
    """Its folder was given, and not the file itself, so what lies beside it is the model's."""
    enclosed: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)
    """The other files inside its archive, and how to read each."""

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"Checkpoint({self.path.name!r}, {self.format}, {len(self)} tensors)"
