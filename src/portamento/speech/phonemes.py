"""Sentences for a voice to say, as the ids that Piper would make of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

START, END, PAD = "^", "$", "_"

_LEAST_KNOWN = 0.8  # of a sentence's symbols
_MADE_UP_WORDS = 8
_MADE_UP_LETTERS = (2, 6)


@dataclass(frozen=True)
class Sentence:
    text: str
    ipa: str


SENTENCES = (
    Sentence("she thought the old bridge was safe.", "ʃiː θˈɔːt ðɪ ˈoʊld bɹˈɪdʒ wʌz sˈeɪf."),
    Sentence("watch five young foxes play, as usual!", "wˈɑːtʃ fˈaɪv jˈʌŋ fˈɑːksᵻz plˈeɪ, æz jˈuːʒuːəl!"),
    Sentence("how much good butter did her boy earn?", "hˌaʊ mˈʌtʃ ɡˈʊd bˈʌɾɚ dˈɪd hɜː bˈɔɪ ˈɜːn?"),
)
"""Between them they have the sounds of English. A voice of another language has most of those too."""


def _made_up(id_map: Mapping[str, Sequence[int]], seed: int) -> list[str]:
    """Words of a voice's own symbols, for one that knows neither IPA nor Latin letters."""
    random = np.random.default_rng(seed)
    symbols = [symbol for symbol in id_map if symbol not in (START, END, PAD, " ")]
    letters = [symbol for symbol in symbols if symbol[:1].isalpha()] or symbols
    said: list[str] = []
    for count in random.integers(*_MADE_UP_LETTERS, size=_MADE_UP_WORDS):
        said += [letters[index] for index in random.integers(len(letters), size=count)]
        said.append(" ")
    return said[:-1]


def phoneme_ids(symbols: Sequence[str], id_map: Mapping[str, Sequence[int]]) -> list[int]:
    """A pad follows every symbol but the last. Symbols that the voice lacks are left out."""
    ids: list[int] = []
    for symbol in (START, *symbols):
        if symbol in id_map:
            ids += [*id_map[symbol], *id_map.get(PAD, ())]
    return [*ids, *id_map.get(END, ())]


def sentences_for(id_map: Mapping[str, Sequence[int]], reads_letters: bool) -> list[list[int]]:
    """The ids of each. `reads_letters`: the voice was trained on text, and not on phonemes."""
    found = []
    for number, sentence in enumerate(SENTENCES):
        symbols = list(sentence.text if reads_letters else sentence.ipa)
        if sum(symbol in id_map for symbol in symbols) < _LEAST_KNOWN * len(symbols):
            symbols = _made_up(id_map, number)
        found.append(phoneme_ids(symbols, id_map))
    return found
