"""The label sets of released models whose files don't carry one."""

from portamento.speech.vocabularies import FAIRSEQ_SPECIALS

ENGLISH = tuple("|ETAONIHSRDLUMWCFGYPBVK'XJQZ")
MMS_ALIGNER = tuple("aienoutsrmkldghybpwcvjzf'qx")


def likely_labels(size: int, extractor_norm: str) -> tuple[str, tuple[str, ...]] | None:
    """A description, and the tokens. torchaudio removes three special rows at load, so each set has two sizes."""
    known = {"the English letters of the LibriSpeech models": ENGLISH}
    if extractor_norm == "layer":  # a group-norm model with 28 labels is VoxPopuli's, with other letters
        known["the MMS aligner's letters"] = MMS_ALIGNER
    for description, letters in known.items():
        for specials in (FAIRSEQ_SPECIALS, ("<pad>",)):
            if len(specials) + len(letters) == size:
                return description, specials + letters
    return None
