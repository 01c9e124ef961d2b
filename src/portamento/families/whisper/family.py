"""The Whisper family, as the layers above see it."""

from collections.abc import Mapping, Sequence
from typing import Any

from portamento.families.family import Family
from portamento.families.whisper.config import EMBEDDING, FAMILY, OUTPUT_LAYER
from portamento.families.whisper.layouts import LAYOUTS
from portamento.families.whisper.settings import settings_of
from portamento.model import Artifact, LoadedModel, LoadOptions, Model, Setting
from portamento.recipes.ledger import Plan
from portamento.targets.target import Target
from portamento.tensors import Checkpoint, Tensors


class WhisperFamily(Family):
    name = FAMILY

    def layout_of(self, checkpoint: Checkpoint) -> str | None:
        return next((name for name, layout in LAYOUTS.items() if layout.recognises(checkpoint)), None)

    def defers(self, checkpoint: Checkpoint, load_options: LoadOptions) -> bool:
        return LAYOUTS[self.layout_of(checkpoint) or "transformers"].defers(checkpoint, load_options)

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        return LAYOUTS[self.layout_of(checkpoint) or "transformers"].read(checkpoint, load_options)

    def canonical(self, model: Model) -> Plan:
        return LAYOUTS[model.layout].canonical(model)

    def comparable(self, model: Model) -> Tensors:
        """The output layer is always there, so that a tied model can be held to one that keeps a copy."""
        tensors = self.canonical(model).tensors
        in_order = {name: tensors[name] for name in model.config.shapes()}
        return in_order | {OUTPUT_LAYER: in_order.get(OUTPUT_LAYER, in_order[EMBEDDING])}

    def load(self, model: Model) -> Any:
        return LAYOUTS[model.layout].native(model)

    def loaded(self, model: Model, device: str | None = None) -> LoadedModel:
        return LAYOUTS[model.layout].loaded(model, device)

    def computes_as_stored(self, model: Model) -> bool:
        return model.layout == "transformers"  # the others' own runtimes are run, and show what they compute in

    def runs_from_tensors(self, checkpoint: Checkpoint) -> bool:
        return self.layout_of(checkpoint) == "transformers"

    def tied(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> list[list[str]] | None:
        embedding = next((name for name in checkpoint if name.endswith(EMBEDDING)), None)
        if embedding is None or not settings.get("tie_word_embeddings", True):
            return []
        outer = embedding.removesuffix(EMBEDDING).removesuffix("model.")
        return [[embedding, outer + OUTPUT_LAYER]]

    def artifact(self, model: Model) -> Artifact:
        from portamento.families.whisper.artifact import WhisperArtifact

        return WhisperArtifact(self, LAYOUTS[model.layout], model)

    def open_graph(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact | None:
        from portamento.families.whisper.onnx_check.opening import open_graph

        return open_graph(checkpoint, load_options)

    def settings(self, model: Model) -> Mapping[str, Setting]:
        return settings_of(model.config, model.layout == "transformers") | dict(LAYOUTS[model.layout].settings(model))

    def exporters(self) -> Sequence[Target]:
        from portamento.families.whisper.exporters import EXPORTERS

        return EXPORTERS
