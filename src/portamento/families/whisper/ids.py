"""Whisper's special tokens, and the rule by which most runtimes work their ids out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from portamento.model import Prompt

LANGUAGES = tuple(
    "en zh de es ru ko fr ja pt tr pl ca nl ar sv it id hi fi vi he uk el ms cs ro da hu ta no th ur hr bg lt la mi ml "  # noqa: SIM905
    "cy sk te fa lv bn sr az sl kn et mk br eu is hy ne mn bs kk sq sw gl mr pa si km sn yo so af oc ka be tg sd gu am "
    "yi lo uz fo ht ps tk nn mt sa lb my bo tl mg as tt haw ln ha ba jw su yue".split()
)
"""In the order of their tokens. Only large-v3 and its descendants have the last."""

ENGLISH_ONLY, MULTILINGUAL, LARGE_V3 = 51_864, 51_865, 51_866
"""The sizes of OpenAI's three vocabularies."""
TIMESTAMPS = 1501
TIMESTAMP_SECONDS = 0.02

_TASK_TOKENS = 6  # translate, transcribe, start of LM, start of previous, no speech, no timestamps


@dataclass(frozen=True)
class SpecialIds:
    end: int
    start: int
    translate: int
    transcribe: int
    previous: int
    no_speech: int
    no_timestamps: int
    languages: Mapping[str, int] = field(hash=False)
    """By code. Empty for an English-only model, whose prompt has no language and no task."""

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def text_among(self, tokens: Iterable[int] | None) -> list[int]:
        """Those of a suppress list that are text, or its end. Each runtime has its own way with the special ones."""
        return sorted({token for token in tokens or () if 0 <= token <= self.end})

    def opening(self, prompt: Prompt) -> list[int]:
        tokens = [self.start]
        if self.languages:
            tokens.append(self.languages[prompt.language or "en"])
            tokens.append(self.translate if prompt.translate else self.transcribe)
        return tokens if prompt.timestamps else [*tokens, self.no_timestamps]


def ids_by_size(vocabulary: int) -> SpecialIds:
    """As openai-whisper has it: every token beyond the multilingual vocabulary is taken for one more language."""
    multilingual = vocabulary >= MULTILINGUAL
    end = 50_257 if multilingual else 50_256
    first_language = end + 2
    translate = vocabulary - TIMESTAMPS - _TASK_TOKENS
    languages = dict(zip(LANGUAGES, range(first_language, translate), strict=False))
    return SpecialIds(
        end=end,
        start=end + 1,
        translate=translate,
        transcribe=translate + 1,
        previous=translate + 3,
        no_speech=translate + 4,
        no_timestamps=translate + 5,
        languages=languages if multilingual else {},
    )
