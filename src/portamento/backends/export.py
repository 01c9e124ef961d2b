"""What a framework's exporter is handed, and the ways in which a runtime's file can be made from that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.measure.sensitivity import Choice
from portamento.model import Arrays, Task

BATCH = "batch"


@dataclass(frozen=True)
class FreeAxis:
    """A length that the model lets its caller choose."""

    name: str
    """`batch`, or what it counts along time: `samples`, `frames` or `tokens`."""
    places: Mapping[str, int]
    """The inputs that have it, and as which of their axes."""
    least: int = 1
    most: int | None = None
    multiple: int = 1


@dataclass(frozen=True)
class Exportable:
    """A model in the one form that every exporter takes."""

    module: Any
    """A torch module of our own, in evaluation mode. It takes `inputs` by position, and returns a tuple of real
    tensors. Its layers have the paths that they have in the user's model. A route may change it."""
    inputs: Arrays
    """An example, under the names that the file is to give them. Those are identifiers."""
    outputs: tuple[str, ...]
    axes: tuple[FreeAxis, ...] = ()
    """Every other axis is to be fixed."""
    options: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    """For the file to hold, where its format has a place."""


@dataclass(frozen=True)
class Written:
    axes: tuple[FreeAxis, ...]
    """Those that the file really leaves free, within the bounds that it declares."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Route:
    """One way from a module to a runtime's file."""

    name: str
    write: Callable[[Exportable, Path], Written]
    """Raises whatever the exporter raises. Its caller silences the exporter, and finds the line."""
    takes_free_axes: bool = True


@dataclass(frozen=True)
class Lowering:
    """A request for a float32 graph in a lower precision."""

    source: Path
    output: Path
    scheme: str
    """`float16` or `int8`."""
    feeds: Sequence[Arrays]
    """Inputs that are like those of ordinary use, to measure each layer's cost on."""
    task: Task
    budget: float | None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Lowered:
    choice: Choice | None
    notes: tuple[str, ...] = ()


class BadOption(PortamentoError):
    """A route can't follow the user's options, and no other could."""


class Stopped(Exception):
    """A route's failure, where the route itself knows which part of the model it failed on."""

    def __init__(self, problem: str, layer: str = "", file: str = "", line: int | None = None) -> None:
        super().__init__(problem, layer, file, line)
        self.problem = problem
        self.layer = layer
        self.file = file
        self.line = line
