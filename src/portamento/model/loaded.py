"""A model that is ready to run, and what is known about its inputs and outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from portamento.model.case import Case
from portamento.model.decoder import Decoder
from portamento.model.model import Assumption, FrontEnd
from portamento.model.processor import Processor
from portamento.model.runner import Arrays, Runner
from portamento.model.task import Task
from portamento.model.transducer import Transducer
from portamento.model.vocabulary import Vocabulary
from portamento.tensors import Array, Shape


@dataclass(frozen=True)
class Streaming:
    """How a model takes a stream. Its runner does one step when it is given `chunk`, `offset` and the caches."""

    stride: int
    """Input frames for each output frame."""
    right_context: int
    layers: int
    heads: int
    width: int
    history: int
    """Frames in each layer's conv cache."""
    refusal: str = ""
    """Why it can't stream, if it can't."""
    fixed: tuple[int, int] | None = None
    """The chunk size and the left chunks, if it was exported for those alone."""
    only: bool = False
    """It has no other way in: a whole utterance is one long chunk."""

    def window(self, chunk_size: int) -> int:
        """Input frames in one chunk."""
        return (chunk_size - 1) * self.stride + self.right_context + 1


@dataclass(frozen=True)
class Lengths:
    """The only numbers of samples that a model takes."""

    least: int
    most: int | None
    default: int
    choices: tuple[int, ...] = ()
    """In rising order, if it takes none between them."""

    def nearest(self, samples: int) -> int:
        """The shortest that holds so many, or else the longest."""
        within = min(max(samples, self.least), self.most or max(samples, self.least))
        return next((choice for choice in self.choices if choice >= within), within)


@dataclass(frozen=True)
class Part:
    """A network of a model that has several, such as a decoder."""

    runner: Runner
    cases: Callable[[Callable[[], list[Case]]], list[Case]]
    """What to run it on. It is handed a way to get the reference's own cases: whole clips, and a padded batch."""
    separate: bool
    """The model's main runner doesn't go through it, so it is checked only if it is run by itself."""


@dataclass(frozen=True)
class OwnFeatures:
    """What a runtime feeds the network, where that isn't what the model's front end gives."""

    runtime: str
    difference: str
    """In a few words."""
    compute: Callable[[Array], Array]
    """From samples to (frames, mels)."""


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    task: Task
    front_end: FrontEnd | None = None
    least_samples: int = 1
    """The shortest clip that gives a frame."""
    vocabulary: Vocabulary | None = None
    assumptions: tuple[Assumption, ...] = ()
    check_inputs: Callable[[Arrays], Arrays] = dict
    """Takes what it needs from a file of inputs, and refuses what it can't be fed."""
    examples: tuple[Arrays, ...] = ()
    """Inputs to try if the user gives none and there is no front end."""
    calibration: tuple[Arrays, ...] = ()
    """Further inputs of ordinary use, for choosing each layer's precision."""
    default_shapes: Mapping[str, Shape] = field(default_factory=dict)
    """Of a graph's inputs, where it takes several shapes and prefers one."""
    complete: Callable[[Arrays, Sequence[str | None]], Arrays] | None = None
    """Adds what else the network takes, such as targets, to a batch made from clips with these texts."""
    hop_samples: int = 0
    """Between two output frames."""
    streaming: Streaming | None = None
    rescoring: tuple[int, float] | None = None
    """eos and the right-to-left decoder's weight, if the runner decodes `targets` against `encoder_out`."""
    lengths: Lengths | None = None
    normalises: float | None = None
    """The epsilon with which the network itself normalises its audio, if it does."""
    parts: Mapping[str, Part] = field(default_factory=dict)
    decoder: Decoder | None = None
    """For a model that writes its text token by token: the same network, driven as in use."""
    transducer: Transducer | None = None
    """Its predictor and joint, which read the runner's `encoder_out`. Its task is CTC only if it has that head too."""
    own_features: OwnFeatures | None = None
    up_to_head: Runner | None = None
    """The runner without whatever its file goes on to do with the model's scores."""
    processor: Callable[[], Processor | None] | None = None
    """Loads what makes its inputs, where there is no front end. Raises CannotRun if that can't be loaded."""
