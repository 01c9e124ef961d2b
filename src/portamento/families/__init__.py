"""One folder a model family: its config, its recipes and its networks."""

from portamento.families.family import Family
from portamento.families.wav2vec2.family import Wav2Vec2Family
from portamento.tensors import Checkpoint

FAMILIES: dict[str, Family] = {family.name: family for family in (Wav2Vec2Family(),)}


def recognise(checkpoint: Checkpoint) -> Family | None:
    return next((family for family in FAMILIES.values() if family.layout_of(checkpoint)), None)
