"""The one interface through which any framework's model is run and looked into."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from portamento.errors import PortamentoError, first_line, raise_if_out_of_memory
from portamento.model.declared import DeclaredInput
from portamento.model.tape import Tape
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import DType

Arrays = dict[str, Array]
Tap = Callable[[str, Array], None]
"""Hears each layer's name and output as it finishes. A layer's later calls are `name#2`, `name#3`."""


class CannotRun(Exception):
    """The runner can't do this: an input that the model refuses, or overrides that it has no means for."""


@contextmanager
def model_errors() -> Iterator[None]:
    """Around a model's own code, which may raise anything. Trouble of ours says nothing about the model."""
    try:
        yield
    except (PortamentoError, CannotRun, OSError, MemoryError):
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise CannotRun(first_line(error)) from error


def why_not(bind: Callable[[Arrays], object], inputs: Arrays) -> str:
    """`declines`, for a graph whose `bind` refuses the inputs that it doesn't take."""
    try:
        bind(inputs)
    except CannotRun as error:
        return str(error)
    return ""


@dataclass(frozen=True)
class Layer:
    kind: str
    """Its class or operator."""
    leaf: bool = True
    role: str | None = None
    """Its name in its family's canonical naming, which pairs it across libraries."""


@dataclass(frozen=True)
class Overrides:
    """Changes that hold for one run, and leave the model as it was."""

    dtype: DType | None = None
    """Compute in this precision."""
    weights: Mapping[str, Array] = field(default_factory=dict)
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Layer, attribute, value."""
    feed: Mapping[str, Array] = field(default_factory=dict)
    """Layers whose input is replaced."""
    substitute: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    """Layers whose output is replaced, by what the function makes of it. That may have another shape."""
    watch: frozenset[str] = frozenset()
    """Layers whose input is tapped too, as `name<`."""
    evaluate: bool = False
    """Leave training mode."""
    until: str | None = None
    """The run may stop once this layer has been tapped."""
    only: frozenset[str] | None = None
    """The tap wants no other layers, so the run may leave them out."""
    nudge: Mapping[str, float] = field(default_factory=dict)
    """Layers whose output gets noise of this root mean square, to see what depends on them."""
    jitter: int | None = None
    """A seed. Inner values are moved by one ulp, as another order of arithmetic would move them."""
    careful: bool = False
    """For a runtime with no float64 mode: operators that it only approximates are computed in float64."""
    earlier: tuple[Arrays, ...] = ()
    """Calls to make first, untapped. Only a model that can keep a state needs to make them."""

    @property
    def precise(self) -> bool:
        # NumPy reads None as float64, so comparing the dtype itself would say yes to a plain run.
        return self.dtype is not None and self.dtype.name == "float64"

    @property
    def alters(self) -> bool:
        edits = self.weights or self.settings or self.feed or self.substitute or self.nudge
        return bool(edits) or self.evaluate or self.careful or self.dtype is not None or self.jitter is not None


PLAIN = Overrides()


class Runner(ABC):
    description: str
    """The implementation, for the verdict: `transformers 5.27 Wav2Vec2ForCTC`."""
    framework = ""
    """Whose layouts its weights have."""
    stand_in = False
    """The model's own library is not what runs."""
    padding_caveat = ""
    """Why this library, whatever the weights, can't give a padded clip the result that it has alone."""
    log_probabilities = False
    """Its main output has been through a log-softmax, which another library's may leave out."""
    approximates = False
    """It has no float64 mode, and takes `careful` instead."""
    training = False
    auxiliary: Collection[str] = frozenset()
    """Outputs that a library adds for its own use, and that a port may leave out. Known once it has run."""
    listed: Collection[str] = frozenset()
    """Outputs that were lists of Python numbers. Known once it has run."""
    layers: Mapping[str, Layer]
    """By path; later calls of a layer share its entry."""

    @abstractmethod
    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        """The model's outputs, the main one first. Raises CannotRun if the model fails on these inputs."""

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        """A run's operations, up to `overrides.until` or to where the model raises.

        Each of the `agreed` layers is one sealed step. A step has to have written the last layer's output.
        """
        raise CannotRun(f"the operations of {self.description} can't be recorded")

    def declines(self, inputs: Arrays) -> str:
        """Why the model, by its own declaration, doesn't take inputs of these shapes. Empty if it does."""
        return ""

    def declared_inputs(self) -> dict[str, DeclaredInput]:
        """In its own order. A live model declares none."""
        return {}

    def weights(self) -> Tensors:
        """Parameters and buffers, by name."""
        return {}

    def constants(self, inputs: Arrays) -> Tensors:
        """What a run uses that doesn't depend on its inputs' values, and that an exporter may have stored."""
        return {}

    def input_names(self, inputs: Arrays) -> dict[str, str]:
        """What the model itself calls each input, where it was given them by position."""
        return {name: name for name in inputs}

    def weights_of(self, layer: str) -> list[str]:
        """The names of a layer's own weights, without those of the layers inside it."""
        return []

    def scalars_of(self, layer: str) -> Arrays:
        """The single floats that a graph's layer computes with. `Overrides.weights` takes these names too."""
        return {}

    def settings(self, layer: str) -> dict[str, Any]:
        """A layer's plain attributes, such as an epsilon or a head count."""
        return {}

    def gradients(self, inputs: Arrays, overrides: Overrides = PLAIN) -> tuple[Arrays, Arrays]:
        """The losses, and the gradient of the first of them for each parameter."""
        raise CannotRun(f"{self.description} has no gradients")

    def layer(self, name: str) -> Layer:
        return self.layers.get(name) or self.layers.get(name.partition("#")[0]) or Layer("output", leaf=False)
