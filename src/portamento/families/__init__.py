"""One folder a model family: its config, its recipes and its networks."""

from portamento.families.acestep.family import AceStepFamily
from portamento.families.family import Family
from portamento.families.library.family import LibraryFamily
from portamento.families.parakeet.family import ParakeetFamily
from portamento.families.wav2vec2.family import Wav2Vec2Family
from portamento.families.wenet.family import WenetFamily
from portamento.families.whisper.family import WhisperFamily
from portamento.tensors import Checkpoint

LIBRARY = LibraryFamily()
"""Known by a config, not by its tensors, so it is what is left when no other family answers."""

# ACE-Step comes first, since its training checkpoint has HuBERT models inside.
FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (AceStepFamily(), Wav2Vec2Family(), WenetFamily(), WhisperFamily(), ParakeetFamily(), LIBRARY)
}


def recognise(checkpoint: Checkpoint) -> Family | None:
    return next(
        (family for family in FAMILIES.values() if family is not LIBRARY and family.layout_of(checkpoint)), None
    )
