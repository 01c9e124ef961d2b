"""An ONNX graph from audio to frames: our export of a wav2vec2 model, or anyone's with its settings beside it."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from portamento.backends.onnx.export import GraphFiles, damaged_record, is_marked, open_export
from portamento.backends.onnx.graph_set import GraphSet
from portamento.families.companions import preprocessor_in
from portamento.families.wav2vec2 import onnx_account, transformers_files
from portamento.families.wav2vec2.settings import settings_beside
from portamento.formats.graph_files import JoinedGraphs
from portamento.model import (
    Account,
    Arrays,
    Artifact,
    Canonical,
    FrontEnd,
    LoadedModel,
    LoadOptions,
    Runner,
    Setting,
)
from portamento.model.altered import Altered
from portamento.speech.vocabularies import from_tokens, read_tokens
from portamento.tasks import CTC, SIGNAL
from portamento.tensors import Checkpoint

FAMILY = "wav2vec2"

# Every released model has these, so a graph that doesn't say is taken to have them too.
_LEAST_SAMPLES = 400
_HOP_SAMPLES = 320
_RECORDED = {"options", "lossy", "front_end", "least_samples", "hop_samples", "labelled"}


def _fed(names: tuple[str, ...], inputs: Arrays) -> Arrays:
    audio = next(iter(inputs.values()))
    lengths = inputs.get("lengths", np.full(len(audio), audio.shape[-1]))
    return dict(zip(names, (audio, lengths), strict=False))


class AudioRunner(Altered):
    """A graph that takes audio, and perhaps `lengths`, fed as the family's other models are."""

    def __init__(self, graph: Runner, names: tuple[str, ...], auxiliary: Collection[str]) -> None:
        super().__init__(graph, inputs=partial(_fed, names))
        self._takes_lengths = len(names) > 1
        self._auxiliary = auxiliary

    @property
    def auxiliary(self) -> Collection[str]:  # type: ignore[override]
        return self._auxiliary

    def declines(self, inputs: Arrays) -> str:
        audio = next(iter(inputs.values()))
        padded = "lengths" in inputs and inputs["lengths"].min() < audio.shape[-1]
        if padded and not self._takes_lengths:
            return "it has no `lengths` input"
        return super().declines(inputs)


class AudioGraph(GraphSet):
    def __init__(self, export: GraphFiles, load_options: LoadOptions) -> None:
        super().__init__(export)
        (self._file,) = export.files
        self._load_options = load_options

    @property
    def takes_audio(self) -> bool:
        inputs = self.wiring(self._file).inputs
        ranks = [len(value.shape) for value in inputs.values()]
        return ranks[:1] == [2] and list(inputs)[1:] in ([], ["lengths"])

    @property
    def labels(self) -> int:
        """The width of its head, or 0 if it has none."""
        if not self.export.record.get("labelled", True):
            return 0
        shape = next(iter(self.wiring(self._file).outputs.values())).shape
        if len(shape) != 3 or shape[2] is None:
            shape = tuple(self.native().get_outputs()[0].shape)  # onnxruntime infers what the file leaves open
        return shape[2] if len(shape) == 3 and isinstance(shape[2], int) else 0

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        record, options, labels = self.export.record, self._load_options, self.labels
        stored = transformers_files.read_beside([self.export.folder], options, labels, None)
        vocabulary = stored.vocabulary
        if options.vocab and labels and not (vocabulary and options.gaps_only):
            vocabulary = from_tokens(read_tokens(options.vocab, labels))
        # The files beside it are what its users go by. The record serves if it was copied without them.
        recorded = FrontEnd(**record.get("front_end", {}))
        normalises = recorded.normalize_eps if record.get("options", {}).get("normalize") else None
        normalize = stored.values.get("normalize", recorded.normalize and normalises is None)
        graph, names = self.runners(device, threads)[self._file], tuple(self.wiring(self._file).inputs)
        runner = AudioRunner(graph, names, auxiliary=["frame_lengths"] if record else [])
        return LoadedModel(
            runner,
            CTC if labels else SIGNAL,
            FrontEnd(stored.values.get("sample_rate", recorded.sample_rate), bool(normalize)),
            record.get("least_samples", _LEAST_SAMPLES),
            vocabulary,
            hop_samples=record.get("hop_samples", _HOP_SAMPLES),
            normalises=normalises,
        )

    def settings(self) -> Mapping[str, Setting]:
        return settings_beside(self.export.folder, self._load_options, self.labels)

    def account(self, source: Canonical) -> Account | None:
        if source.family != FAMILY or not self.as_exported:
            return None
        return onnx_account.account(self.audit(self._file, source.tensors), source.config, self.export.record)


def open_graph(checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact | None:
    if isinstance(checkpoint, JoinedGraphs):
        return None
    if export := open_export(checkpoint, FAMILY):
        if len(export.files) > 1 or not export.record.keys() >= _RECORDED:
            raise damaged_record(checkpoint)
        graph = AudioGraph(export, load_options)
        return graph if graph.takes_audio else None
    folder = checkpoint.path.parent
    has_front_end = preprocessor_in(folder) is not None
    has_labels = load_options.vocab is not None or transformers_files.has_tokenizer(folder, load_options)
    if is_marked(checkpoint) or not (has_front_end or has_labels):
        return None
    graph = AudioGraph(GraphFiles({checkpoint.path.name: checkpoint}, {}), load_options)
    return graph if graph.takes_audio and (has_front_end or graph.labels) else None
