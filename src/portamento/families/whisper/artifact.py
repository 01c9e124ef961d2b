"""A Whisper checkpoint of any layout, as something to verify."""

from collections.abc import Sequence

from portamento.families.checkpoint_artifact import CheckpointArtifact
from portamento.families.family import Family
from portamento.families.whisper.layout import Layout
from portamento.model import Decoder, Divergence, Model


class WhisperArtifact(CheckpointArtifact):
    def __init__(self, family: Family, layout: Layout, model: Model) -> None:
        super().__init__(family, layout.unpacked(model))
        self.layout = layout

    def defects(self) -> Sequence[Divergence]:
        return self.layout.defects(self.model)

    def decoder(self, threads: int = 0) -> Decoder | None:
        return self.layout.runtime(self.model, threads) if self.model.config.ids else None
