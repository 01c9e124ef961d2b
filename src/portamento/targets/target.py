"""What a target is given, and what it plans to write."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portamento.measure.sensitivity import Choice
from portamento.model import Model
from portamento.recipes.ledger import Plan
from portamento.speech.audio import Clip
from portamento.targets.usage import IN_PORTAMENTO
from portamento.tensors import Checkpoint, Tensors

SHARD_BYTES = 10 * 10**9
"""A library's folder is sharded above this, unless --shard-size says otherwise."""


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    """After selection, the user's recipe and the cast."""
    model: Model | None
    """The same, where it is of a family that the target knows."""
    reference: Model | None
    """The source as it was, before the cast."""
    options: Mapping[str, Any]
    shard_bytes: int | None = None
    dtype: str = ""
    """For a runtime's files, whose target does its own casting."""
    quantize: str = ""
    """One of the target's `schemes`, or empty."""
    budget: float | None = None
    chunk_size: int | None = None
    left_chunks: int | None = None
    clips: Callable[[], list[Clip]] = list
    """The user's audio, or the bundled speech."""


@dataclass(frozen=True)
class WeightFile:
    name: str
    """Its path inside the output folder; empty if it is the output."""
    container: str
    tensors: Tensors
    shard_bytes: int | None = None
    metadata: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Caveat:
    """The target's own library would compute something else from these files."""

    text: str
    config: Any
    """What it would compute, so that the difference can be measured."""


@dataclass(frozen=True)
class Companions:
    """The files that go along with an exported graph, by their names there."""

    texts: dict[str, str]
    copies: dict[str, Path]


@dataclass
class Bundle:
    """Everything that will be written. It is complete, and checked, before any weight is read."""

    plan: Plan
    weights: list[WeightFile]
    texts: dict[str, str] = field(default_factory=dict)
    copies: dict[str, Path] = field(default_factory=dict)
    """The source's files that go along as they are, by their paths in the output."""
    binaries: dict[str, bytes] = field(default_factory=dict)
    kept: set[str] = field(default_factory=set)
    """The source's settings by key, and the files of its archive by name, that the port has as they were."""
    check: tuple[str, Model] | None = None
    """A folder inside the output and its reference, if it is not the whole output that can be run."""
    write: Callable[[Path], list[str]] | None = None
    """Builds a runtime's files in the output folder, or as the output file, and returns its notes."""
    choice: Choice | None = None
    caveat: Caveat | None = None
    unchecked: str = ""
    """Why outputs can't be run, if they can't."""
    usage: str = ""
    """In place of the target's, where it depends on the model."""


@dataclass(frozen=True)
class Target:
    """One way to write a model. A family lists its own; a container takes any tensors."""

    name: str
    plan: Callable[[Job], Bundle]
    options: Mapping[str, Any] = field(default_factory=dict)
    """The keys of --option, and their types."""
    shards: bool = False
    runtime: bool = False
    """It writes a runtime's files and not a library's, so it gets the tensors uncast and sees to their precision."""
    streams: bool = False
    schemes: tuple[str, ...] = ()
    """The values of --quantize that it takes."""
    one_file: bool = False
    """Its output is a file, and not a folder."""
    sealed: bool = False
    """Its output is a package, whose contents are its runtime's to choose."""
    usage: str = IN_PORTAMENTO
    """The line of code that loads it, as a template of `targets.usage`."""
