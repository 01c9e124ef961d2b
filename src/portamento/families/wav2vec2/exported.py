"""A graph that torch's exporter made of the family's network, with transformers' files in its metadata."""

from collections.abc import Mapping
from dataclasses import replace

from portamento.families.library.exported import RECORD, ExportRecord, Surrounded
from portamento.families.library.surrounded import ModelKind
from portamento.families.wav2vec2 import transformers_files, write
from portamento.families.wav2vec2.settings import settings_beside
from portamento.model import Arrays, FrontEnd, Lengths, LoadedModel, Model, Setting
from portamento.model.altered import Altered
from portamento.speech.framing import Framing
from portamento.targets.target import Companions
from portamento.tasks import CTC, SIGNAL


def beside_a_graph(model: Model) -> Companions:
    config = model.config
    texts, copies = write.beside_the_weights(model, write.in_layout(model, "transformers"))
    kind = ModelKind(transformers_files.class_name(config), ("input_values",), (CTC if config.head else SIGNAL).name)
    record = ExportRecord(kind, Framing(config.hop_samples, config.least_samples), family=model.family)
    return Companions(texts | {RECORD: record.text()}, copies)


class _AudioAlone(Altered):
    def declines(self, inputs: Arrays) -> str:
        if "lengths" in inputs and inputs["lengths"].min() < inputs["audio"].shape[-1]:
            return "it has no `lengths` input"
        return super().declines(inputs)


class AudioExport(Surrounded):
    """It is fed as the family's other models are, and its settings are compared in their terms."""

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        model, folder = super().load(device, threads), self.surroundings.folder
        assert folder is not None and self.framing is not None
        stated = transformers_files.read_beside([folder], self.surroundings.load_options, 0, None).values
        samples = next(iter(model.runner.declared_inputs().values())).shape[-1]
        return replace(
            model,
            runner=_AudioAlone(model.runner, inputs=lambda inputs: {"audio": next(iter(inputs.values()))}),
            front_end=FrontEnd(stated.get("sample_rate", FrontEnd.sample_rate), stated.get("normalize", False)),
            least_samples=self.framing.least_samples,
            lengths=Lengths(samples, samples, samples) if samples else None,
        )

    def settings(self) -> Mapping[str, Setting]:
        around = self.surroundings
        assert around.folder is not None
        labels = around.config.get("vocab_size") if around.kind.task == CTC.name else None
        return settings_beside(around.folder, around.load_options, labels)
