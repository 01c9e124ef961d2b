"""transformers has several ways to state one prompt. Two folders are compared by what their settings do."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from portamento.families.whisper.config import Config
from portamento.families.whisper.ids import SpecialIds
from portamento.families.whisper.standard import default_alignment_heads
from portamento.families.whisper.token_names import ENGLISH_END
from portamento.model import Setting

_GENERATION = "generation_config"


def by_effect(settings: Mapping[str, Setting], config: Config) -> dict[str, Setting]:
    """The library's settings, less those that the family's own terms cover or that Whisper never reads."""
    kept = dict(settings)
    if config.ids is None or config.obstacles or _GENERATION not in kept:
        return kept
    kept.pop("tokenizer.model_max_length", None)
    if config.ids.end == ENGLISH_END:  # it never uses the languages' names, and the Hub has an older one for Hebrew
        kept.pop("tokenizer.labels", None)
    whole = kept[_GENERATION]
    generation = _with_plain_prompt(whole.value, config.ids)
    generation.pop("bos_token_id", None)  # the start token is already worked out from it
    heads = generation.pop("alignment_heads", None)
    kept[_GENERATION] = replace(whole, value=generation)
    # The upper half is what a model gets when it comes back from a file that has no place for them.
    if sorted(config.generation.alignment_heads or ()) != sorted(default_alignment_heads(config)):
        kept[f"{_GENERATION}[alignment_heads]"] = replace(whole, value=heads)
    return kept


def _with_plain_prompt(stated: Mapping[str, Any], ids: SpecialIds) -> dict[str, Any]:
    """A fixed language and translation are compared in the family's terms, whichever keys state them."""
    generation = dict(stated)
    forced = [token for _, token in generation.get("forced_decoder_ids", ())]
    if set(forced) <= {None, *ids.languages.values(), ids.transcribe, ids.translate, ids.no_timestamps}:
        generation.pop("forced_decoder_ids", None)
    if ids.languages:
        named = [generation.pop(key, None) for key in ("language", "task")]
        generation["prompt has a task"] = any(named) or ids.transcribe in forced or ids.translate in forced
    return generation
