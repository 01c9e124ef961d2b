"""A Whisper model's graphs, ours or anyone's, as something to run and verify."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from portamento.backends.onnx.artifact import OnnxArtifact
from portamento.backends.onnx.export import GraphFiles
from portamento.backends.onnx.graph_set import GraphSet
from portamento.backends.onnx.runner import OnnxRunner
from portamento.backends.onnx.sessions import open_session
from portamento.errors import PortamentoError
from portamento.families.whisper.causes import known_causes
from portamento.families.whisper.config import FAMILY
from portamento.families.whisper.loading import as_loaded
from portamento.families.whisper.onnx_check import trial
from portamento.families.whisper.onnx_check.account import account_of
from portamento.families.whisper.onnx_check.consumer import Consumer, GraphRuntime
from portamento.families.whisper.onnx_check.names import LayerNames
from portamento.families.whisper.onnx_check.runner import WhisperGraphs
from portamento.families.whisper.onnx_check.session import Session
from portamento.families.whisper.onnx_check.sherpa import Sherpa
from portamento.families.whisper.runtime import TOKENS
from portamento.model import Account, Artifact, CannotRun, Canonical, Decoder, Divergence, LoadedModel, Setting
from portamento.tensors import Checkpoint


class WhisperGraphSet(GraphSet):
    def __init__(self, export: GraphFiles, consumer: Consumer, named: Checkpoint | None, notes: Sequence[str]) -> None:
        """`named` is the file that the user gave, unless it was a folder."""
        super().__init__(export)
        self.files += consumer.files
        self.notes = tuple(notes)
        self._consumer = consumer
        self.named = named
        if consumer.unreadable:
            return
        self.model = model = consumer.model
        self.assumptions = model.assumptions
        self.notes += model.notes
        for number, (name, file) in enumerate(export.files.items()):
            self._stored[name] = OnnxArtifact(file, naming=LayerNames(model.config, "decoder" if number else "encoder"))

    def alone(self, inputs: Collection[str]) -> Artifact:
        return self if self.named is None or TOKENS in inputs else OnnxArtifact(self.named)

    def _refuse(self, defects: Sequence[Divergence]) -> None:
        for defect in defects:
            problem = f"{self._consumer.name} can't run the graphs in {self.export.folder}"
            raise PortamentoError(problem, *defect.evidence, defect.fix)

    def runners(self, device: str | None, threads: int) -> dict[str, OnnxRunner]:
        return {file: graph.runner(device, threads, by_role=True) for file, graph in self._graphs.items()}

    def _runtime_on(self, runners: Mapping[str, OnnxRunner], threads: int) -> GraphRuntime:
        return self._consumer.runtime([Session(file, one.whole.open) for file, one in runners.items()], threads)

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        self._refuse(self._consumer.unreadable)
        runners, config = self.runners(device, threads), self._consumer.model.config
        runtime = self._runtime_on(runners, threads) if config.hears_speech else None
        return as_loaded(WhisperGraphs(runners, self._consumer), config, runtime, self.assumptions)

    def _plain_runtime(self, threads: int) -> GraphRuntime:
        """Straight from the files, which are not parsed here. Each session starts when it is first called."""
        starts = {name: partial(open_session, file.path, threads=threads) for name, file in self.export.files.items()}
        return self._consumer.runtime([Session(name, cache(start)) for name, start in starts.items()], threads)

    def decoder(self, threads: int = 0) -> Decoder | None:
        consumer = self._consumer
        self._refuse(consumer.unreadable)
        if consumer.model.config.ids is None:
            return None
        if consumer.hides_errors:
            failure = trial.failure_in_use(consumer, self._plain_runtime(threads))
            self._refuse([*self._on_their_face, *filter(None, [failure])])
        return self._plain_runtime(threads)

    def native(self) -> Any:
        """The session of the file that was named, or else each file's by its name."""
        if self.named is not None:
            return OnnxArtifact(self.named).native()
        return {name: graph.native() for name, graph in self._stored.items()}

    def settings(self) -> Mapping[str, Setting]:
        return {} if self._consumer.unreadable else self._consumer.settings()

    @cached_property
    def _on_their_face(self) -> list[Divergence]:
        return self._consumer.defects([self.wiring(file) for file in self.export.files])

    def defects(self) -> Sequence[Divergence]:
        if found := self._consumer.unreadable or self._on_their_face:
            return found
        if not self._consumer.model.config.hears_speech:
            return []
        if failure := trial.failure_in_use(self._consumer, self._runtime_on(self.runners(None, 0), 0)):
            return [failure]
        rounding = self.rounding()
        if rounding and not rounding.without:
            return []
        exact = rounding.without({}) if rounding and rounding.without else self
        assert isinstance(exact, WhisperGraphSet)
        return exact._inconsistencies()

    def _inconsistencies(self) -> list[Divergence]:
        consumer, runners = self._consumer, self.runners(None, 0)
        try:
            faults = [trial.fault_in_caches(consumer, self._runtime_on(runners, 0))]
            if consumer.short_frames:
                encoder = next(iter(runners.values()))
                faults.append(trial.fault_in_short_features(encoder, consumer.model.config, consumer.short_frames))
        except CannotRun as error:
            return [Divergence("decoding", "a graph that fails in use", "Export it again.", (f"It raises: {error}",))]
        return list(filter(None, faults))

    def account(self, source: Canonical) -> Account | None:
        if source.family != FAMILY or len(self.export.files) != 2 or not self.as_exported:
            return None
        encoder, decoder = (self.audit(file, source.tensors) for file in self.export.files)
        consumer = self._consumer
        account = account_of(encoder, decoder, source.config, stacked=isinstance(consumer, Sherpa))
        if consumer.unreadable:
            return account
        config = replace(consumer.model.config, tied=False)  # the graph has its output layer, whatever the config says
        return replace(account, known_causes=known_causes(source, config, consumer.name))
