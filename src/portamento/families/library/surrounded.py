"""A transformers audio model with what surrounds it, be it the class itself or a graph that was exported from it."""

import importlib
import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from portamento.errors import PortamentoError
from portamento.families.library.labels import vocabulary_of
from portamento.families.library.processors import TOKENS, NetworkFacts, processor_of
from portamento.model import (
    Arrays,
    Assumption,
    CannotRun,
    FrontEnd,
    Lengths,
    LoadedModel,
    LoadOptions,
    Processor,
    Runner,
)
from portamento.model.altered import Altered
from portamento.model.task import Task
from portamento.model.vocabulary import Vocabulary
from portamento.speech.framing import Framing, measure_framing
from portamento.speech.processed import Feeder, noise
from portamento.tasks import CLASSES, CTC, SIGNAL, TASKS

_NOT_AUDIO = (TOKENS, "pixel_values")
_MASK = "attention_mask"


@dataclass(frozen=True)
class ModelKind:
    """What is known of a model from its class. An export records it, so that it can be used without the class."""

    name: str
    takes: tuple[str, ...]
    """The arguments of its `forward`, the main one first."""
    task: str
    speaks: bool = False
    drops_padding: bool = False
    """It decodes for itself, and leaves out the frames that its mask hides."""


def kind_of(network: Any) -> ModelKind:
    name = type(network).__name__
    parameters = inspect.signature(network.forward).parameters.values()
    takes = [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    takes = sorted(takes, key=lambda one: one != network.main_input_name) or [str(network.main_input_name)]
    task: Task = SIGNAL
    if name.endswith("ForCTC"):
        task = CTC
    elif name.endswith("Classification") and takes[0] not in _NOT_AUDIO:
        task = CLASSES
    tables = importlib.import_module("transformers.models.auto.modeling_auto")
    voices = tables.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES | tables.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES
    speaks = takes[0] == TOKENS and network.config.model_type in voices
    return ModelKind(name, tuple(takes), task.name, speaks, task is CTC and network.can_generate())


@dataclass(frozen=True)
class LibrarySurroundings:
    kind: ModelKind
    folder: Path | None
    config: Mapping[str, Any]
    load_options: LoadOptions = field(default_factory=LoadOptions)

    @cached_property
    def _processor(self) -> Processor | CannotRun | None:
        try:
            return processor_of(NetworkFacts(self.folder, self.config, self.kind.takes), self.kind.speaks)
        except CannotRun as error:
            return error

    def processor(self) -> Processor | None:
        """Raises CannotRun if it has one that transformers can't load."""
        if isinstance(self._processor, CannotRun):
            raise self._processor
        return self._processor

    def vocabulary(self) -> Vocabulary | None:
        return vocabulary_of(self.folder, self.config, self.load_options) if self.kind.task == CTC.name else None

    def around(self, model: LoadedModel) -> LoadedModel:
        """A tokenizer that can't be read stops no comparison of networks: that of the settings tells of it."""
        try:
            vocabulary = self.vocabulary()
        except (CannotRun, PortamentoError):
            if self.load_options.vocab:
                raise
            vocabulary = None
        task = model.task if self.kind.task == SIGNAL.name else TASKS[self.kind.task]
        return replace(model, task=task, vocabulary=vocabulary, processor=self.processor)

    def framing(self, runner: Runner, exactly: bool) -> Framing:
        """Of a CTC model that takes any length."""
        feeder = self._feeder(runner)
        rate = feeder.processor.sample_rate
        assert rate is not None

        def frames(samples: int) -> int:
            inputs = self._without_padding(feeder, feeder.batch(noise(samples)))
            return int(next(iter(runner.run(inputs).values())).shape[1])

        return measure_framing(frames, rate, exactly)

    def listening(self, model: LoadedModel, framing: Framing | None) -> LoadedModel:
        """It takes (1, samples) `audio`, and gives scores for each frame."""
        if self.kind.task != CTC.name:
            raise PortamentoError(
                f"a {self.kind.name} can't give text here: it is no CTC model",
                "Give a model whose class ends in ForCTC, or one of WeNet or Whisper.",
            )
        try:
            vocabulary, feeder = self.vocabulary(), self._feeder(model.runner)
            framing = framing or self.framing(model.runner, exactly=False)
            most = feeder.most_samples()
        except CannotRun as error:
            raise PortamentoError(
                f"this {self.kind.name} can't be run on speech: {error}",
                "Put the files of the processor that it was trained with into its folder.",
            ) from error

        def inputs(heard: Arrays) -> Arrays:
            return feeder.padded(self._without_padding(feeder, feeder.batch(heard["audio"][0])))

        assert feeder.processor.sample_rate is not None
        assumptions = model.assumptions
        if feeder.processor.caveat:
            reason = "the model has no feature extractor of its own"
            assumptions += (
                Assumption("features", "the usual ones", reason, "put its preprocessor_config.json beside it"),
            )
        return replace(
            model,
            assumptions=assumptions,
            runner=Altered(model.runner, inputs=inputs),
            front_end=FrontEnd(feeder.processor.sample_rate),
            vocabulary=vocabulary,
            least_samples=framing.least_samples,
            hop_samples=framing.hop_samples,
            lengths=None if most is None else Lengths(1, most, most),
        )

    def _feeder(self, runner: Runner) -> Feeder:
        processor = self.processor()
        if processor is None or processor.sample_rate is None:
            raise CannotRun("it has no feature extractor")
        names: Collection[str] = runner.declared_inputs() or self.kind.takes
        return Feeder(processor, runner, {self.kind.takes[0], *names})

    def _without_padding(self, feeder: Feeder, inputs: Arrays) -> Arrays:
        """A processor may end even a lone clip with a step that its mask hides."""
        if not self.kind.drops_padding or _MASK not in inputs:
            return inputs
        real = np.arange(np.count_nonzero(inputs[_MASK]))
        return inputs | {name: inputs[name].take(real, axis) for name, axis in feeder.time_axes.items()}
