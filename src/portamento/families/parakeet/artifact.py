"""A checkpoint of the family, as something to verify."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from portamento.errors import PortamentoError
from portamento.families.checkpoint_artifact import CheckpointArtifact
from portamento.families.parakeet import defects
from portamento.families.parakeet.choosing import with_only
from portamento.families.parakeet.config import Config, Head
from portamento.families.parakeet.driving import FACTOR
from portamento.families.parakeet.layouts import MLX, NEMO, TRANSFORMERS, split_like
from portamento.model import Account, Artifact, Canonical, Divergence, LoadOptions


class ParakeetArtifact(CheckpointArtifact):
    def account(self, source: Canonical) -> Account | None:
        return super().account(replace(source, tensors=split_like(source.tensors, self.family.comparable(self.model))))

    def defects(self) -> Sequence[Divergence]:
        finders = {NEMO: defects.of_nemo, TRANSFORMERS: defects.of_transformers, MLX: defects.of_mlx}
        return list(finders[self.model.layout](self.model))

    def beside(self, other: Artifact) -> Artifact:
        """A hybrid stands for the head that the other model has."""
        settings = other.settings()
        if FACTOR not in settings:
            return self.alone(())
        heads: tuple[Head, ...] = getattr(other, "heads", ())
        if len(heads) != 1 or heads == self.heads:
            return self
        if heads[0] not in self.heads:
            raise PortamentoError(
                "one model has only a CTC head, and the other only a transducer",
                "Verify each against the hybrid that it came from.",
            )
        note = f"Only the {heads[0]} head of the hybrid was compared: the other model has no other."
        narrowed = with_only(self.model, heads[0])
        return self.family.artifact(replace(narrowed, notes=(*narrowed.notes, note)))

    @property
    def heads(self) -> tuple[Head, ...]:
        config: Config = self.model.config
        return config.heads

    def alone(self, inputs: Collection[str]) -> Artifact:
        """Beside a model of no family, a transformers folder is called as its class is."""
        from portamento.families import LIBRARY

        model = self.model
        if model.layout != TRANSFORMERS or not (model.as_saved or model.edited):
            return self
        by_class = LIBRARY.read(model.checkpoint, LoadOptions())
        return LIBRARY.artifact(replace(by_class, as_saved=model.as_saved, edited=model.edited, notes=model.notes))
