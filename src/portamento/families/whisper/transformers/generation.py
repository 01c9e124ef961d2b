"""The settings of `generate`: from generation_config.json, or else, as in the library, from the model's config."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from portamento.families.whisper.config import Generation
from portamento.families.whisper.ids import SpecialIds
from portamento.families.whisper.languages import language_code
from portamento.families.whisper.transformers.remarks import Remarks
from portamento.formats.text import read_settings
from portamento.model.model import Use

GENERATION = "generation_config.json"


class GenerationSettings(BaseModel):
    """The keys that we follow. None is what the file doesn't state."""

    decoder_start_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    no_timestamps_token_id: int | None = None
    prev_sot_token_id: int | None = None
    lang_to_id: dict[str, int] | None = None
    task_to_id: dict[str, int] | None = None
    is_multilingual: bool | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    alignment_heads: list[tuple[int, int]] | None = None
    forced_decoder_ids: list[tuple[int, int | None]] | None = None
    language: str | list[str] | None = None
    task: str | None = None

    @property
    def ends(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


# Each changes the text unless it has this value, or none.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "temperature", "top_p", "typical_p"), 1),
    **dict.fromkeys(("length_penalty", "repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("diversity_penalty", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "min_p"), 0),
    **dict.fromkeys(("do_sample", "early_stopping", "renormalize_logits", "remove_invalid_values"), False),
    **dict.fromkeys(("return_timestamps", "condition_on_prev_tokens"), False),
    **dict.fromkeys(("max_new_tokens", "max_time", "bad_words_ids", "sequence_bias", "force_words_ids"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold", "stop_strings"), None),
    "top_k": 50,
    "max_initial_timestamp_index": 50,
    "max_length": 448,
}
_IDLE = re.compile(
    r"_.*|transformers_version|(bos|pad)_token_id|.*cache.*|.*compile.*|output_.*|return_dict.*|.*assistant.*"
    r"|target_lookbehind|low_memory"
)


def generation_use(key: str, value: Any) -> Use:
    if key == "eos_token_id" and isinstance(value, list) and len(value) > 1:
        return "surrounding"
    if key == "forced_decoder_ids" and isinstance(value, list) and len(value) > len(("language", "task", "times")):
        return "surrounding"
    if key in GenerationSettings.model_fields:
        return "read"
    if value is None or _IDLE.fullmatch(key) or (key in _NEUTRAL and value == _NEUTRAL[key]):
        return "inert"
    return "surrounding" if key in _NEUTRAL else "unknown"


def read_decoding(folder: Path | None, config: Mapping[str, Any], remarks: Remarks) -> tuple[GenerationSettings, str]:
    """And the name of the file that states it."""
    stated, name = dict(config), "config.json"
    if folder and (folder / GENERATION).is_file():
        stated, name = read_settings(folder / GENERATION), GENERATION
        remarks.read(folder / GENERATION, stated, generation_use)
        if stated.get("_from_model_config") and (ignored := [key for key in ("language", "task") if stated.get(key)]):
            remarks.notes.append(
                f"{name} has _from_model_config, so transformers ignores its {' and '.join(ignored)}, and so do we."
            )
            stated = stated | dict.fromkeys(ignored)
        if stated.get("forced_decoder_ids") is None:
            stated = stated | {"forced_decoder_ids": config.get("forced_decoder_ids")}
    try:
        return GenerationSettings.model_validate(stated), name
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        problem = f"{key} in {name} can't be {str(stated[str(key)])[:60]}"
        remarks.defect("decoding", "damaged decoding settings", problem, "Mend it, or take it out.")
        return GenerationSettings(), name


def generation_in(decoding: GenerationSettings, file: str, ids: SpecialIds | None, remarks: Remarks) -> Generation:
    """transformers suppresses only what is listed, so a list that is left out is an empty one."""
    language, translate = _prompt(decoding, file, ids, remarks) if ids and ids.languages else (None, False)
    return Generation(
        tuple(decoding.suppress_tokens or ()),
        tuple(decoding.begin_suppress_tokens or ()),
        tuple(decoding.alignment_heads or ()) or None,
        language,
        translate,
    )


def _prompt(decoding: GenerationSettings, file: str, ids: SpecialIds, remarks: Remarks) -> tuple[str | None, bool]:
    """`language` and `task` go before the older `forced_decoder_ids`, which either of them turns off."""
    if decoding.language is None and decoding.task is None:
        forced = [token for _, token in decoding.forced_decoder_ids or ()]
        language = next((code for code, token in ids.languages.items() if [token] == forced[:1]), None)
        return language, ids.translate in forced
    if decoding.task not in (None, "transcribe", "translate"):
        problem = f"{file} has task = {decoding.task!r}"
        remarks.defect("decoding", "an unknown task", problem, "Set it to transcribe or translate.")
    given = decoding.language[0] if isinstance(decoding.language, list) and decoding.language else decoding.language
    codes = {code.lower(): code for code in ids.languages}
    language = codes.get(language_code(given)) if isinstance(given, str) else None
    if given and language is None:
        problem = f"{file} has language = {given!r}, for which the model has no token"
        remarks.defect("decoding", "an unknown language", problem, "Set it to one of its lang_to_id, or take it out.")
    return language, decoding.task == "translate"
