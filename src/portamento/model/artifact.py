"""Anything that can be verified: a checkpoint, a folder, a graph, a trace or a live object."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from portamento.model.case import Case
from portamento.model.decoder import Decoder
from portamento.model.findings import NOT_RUN, Divergence, Outcome
from portamento.model.loaded import LoadedModel
from portamento.model.model import Assumption
from portamento.model.runner import Overrides
from portamento.model.task import Task
from portamento.tensors import Tensor, Tensors


@dataclass(frozen=True)
class Canonical:
    """A model's weights under its family's one naming."""

    family: str
    config: Any
    tensors: Tensors


@dataclass(frozen=True)
class Expected:
    """One of a port's weights, and what it has to hold."""

    name: str
    stored: Tensor
    wanted: Tensor
    """Worked out from the source, in the layout in which the port uses it."""
    sources: tuple[str, ...]
    """The canonical names that it is made from."""


@dataclass(frozen=True)
class Account:
    """A port's weights, held to those of a source of its own family."""

    expected: Sequence[Expected]
    left_out: Sequence[str] = ()
    """Canonical names that this kind of port rightly has no place for. Every other one must be a source."""
    faults: Sequence[Divergence] = ()
    """What is wrong apart from values, such as a weight with no source, or another interface."""
    known_causes: Sequence[Divergence] = ()
    """If one of these canonical layers turns out to be wrong, this is why."""


@dataclass(frozen=True)
class Rounding:
    """How an artifact loses precision, and how to run it without that."""

    scheme: str
    """In a word or two: `float16`, `int8`."""
    without: Callable[[Mapping[str, Tensor]], "Artifact"] | None
    """The artifact computing in float32 throughout, with these values in place of the weights so named, and the
    stored values of the rest. Its layers, outputs and weights keep their names. None if its rounding can't be
    taken out."""
    tensors: Tensors = field(default_factory=dict)
    """Those of its `weights` that are rounded, scalars too: each is `Rounded`, or of a narrow float dtype."""
    obstacle: str = ""
    """Why its rounding can't be taken out, if it can't."""
    in_float16: Overrides | None = None
    """If its users will compute in float16, where a value can overflow: how to make what `load` gives do so."""
    calibrated: bool = False
    """Its activations have fixed ranges, so it is not meant for inputs beyond them."""


@dataclass(frozen=True)
class Setting:
    """Something outside the network that changes what a user gets."""

    part: Literal["input", "vocabulary", "decoding"]
    value: Any
    presumed: bool = False
    """The files don't state it: it is what such a model needs. A port is never failed on a presumption of its own."""
    kin: str = ""
    """The library in whose terms alone it is stated. It is not missed in a model that has none of that kin."""


class Artifact(ABC):
    files: tuple[Path, ...] = ()
    """All that it is read from."""
    assumptions: tuple[Assumption, ...] = ()
    notes: tuple[str, ...] = ()
    has_family = False
    """If so, its family has checked the keys of --set."""

    @abstractmethod
    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        """As its users will run it. Raises MissingExtra if that takes a framework which isn't installed."""

    @abstractmethod
    def native(self) -> Any:
        """What `load_model` gives: an object of its own framework."""

    @abstractmethod
    def weights(self) -> Tensors:
        """As they are stored, quantised ones as the real numbers that they stand for. No framework is loaded."""

    def listening(self, threads: int = 0) -> LoadedModel:
        """As it is run to score the frames of a recording: with a front end, if it can have one."""
        return self.load(None, threads)

    def canonical(self) -> Canonical | None:
        return None

    def account(self, source: Canonical) -> Account | None:
        """None if it isn't known where this artifact keeps each of that family's weights."""
        return None

    def rounding(self) -> Rounding | None:
        return None

    def settings(self) -> Mapping[str, Setting]:
        return {}

    def defects(self) -> Sequence[Divergence]:
        """What in its own files will make its runtime crash or go wrong, whatever it is compared with."""
        return ()

    def decoder(self, threads: int = 0) -> Decoder | None:
        """For a model that writes token by token: the runtime that its users run. Raises MissingExtra without that."""
        return None

    def beside(self, other: "Artifact") -> "Artifact":
        """What it stands for, when it is compared with that one."""
        return self

    def alone(self, inputs: Collection[str]) -> "Artifact":
        """If a file that was named brought others along: that file by itself, unless the inputs are for the whole."""
        return self

    def check_own_runtime(self, cases: Sequence[Case], task: Task, budget: float | None) -> Outcome:
        """Where `load` gives a stand-in for a runtime: hold the runtime itself to that."""
        return NOT_RUN
