"""A Whisper checkpoint of any layout, as something to verify."""

from collections.abc import Sequence
from dataclasses import replace

from portamento.errors import PortamentoError
from portamento.families.checkpoint_artifact import CheckpointArtifact
from portamento.families.family import Family
from portamento.families.whisper.causes import known_causes
from portamento.families.whisper.layout import Layout
from portamento.model import Account, Canonical, Decoder, Divergence, Model


class WhisperArtifact(CheckpointArtifact):
    def __init__(self, family: Family, layout: Layout, model: Model) -> None:
        super().__init__(family, layout.unpacked(model))
        self.layout = layout

    def account(self, source: Canonical) -> Account | None:
        account = super().account(source)
        if account is None:
            return None
        computes_positions = self.layout.computes_positions(self.model)
        causes = known_causes(source, self.model.config, self.layout.library, computes_positions)
        return replace(account, known_causes=causes)

    def defects(self) -> Sequence[Divergence]:
        return self.layout.defects(self.model)

    def decoder(self, threads: int = 0) -> Decoder | None:
        if not self.model.config.hears_speech:
            raise PortamentoError(
                f"{self.model.checkpoint.path} can't give text: its special tokens or its features don't fit it",
                "Give the tokenizer that it was trained with, as --vocab tokenizer.json.",
            )
        return self.layout.runtime(self.model, threads)
