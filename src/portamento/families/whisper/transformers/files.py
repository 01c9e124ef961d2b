"""The small files of a transformers folder, for a model of any layout."""

from pathlib import Path
from typing import Any

from portamento.families.whisper.config import Config, Generation
from portamento.families.whisper.ids import SpecialIds
from portamento.families.whisper.source import generation_of, require_ids
from portamento.families.whisper.standard import tokenizer_assumption, tokenizer_of
from portamento.families.whisper.tokenizer_files import COMPANIONS, SETTINGS, WHOLE
from portamento.families.whisper.tokenizer_texts import tokenizer_texts
from portamento.formats.text import json_text
from portamento.model import Model
from portamento.targets.target import Job

CONFIG, GENERATION, PREPROCESSOR = "config.json", "generation_config.json", "preprocessor_config.json"

Files = tuple[dict[str, str], dict[str, Path], list[str]]
"""The texts to write and the source's files to copy, each by its name in the folder; and notes."""

_LATEST_START = 50  # timestamps


def folder_files(job: Job) -> Files:
    """config.json, generation_config.json, preprocessor_config.json and the tokenizer's files, each complete."""
    assert job.model is not None
    config, ids = job.model.config, require_ids(job)
    generation, notes = generation_of(job)
    texts, copies, tokenizer_notes = tokenizer_files(job.model)
    texts |= {
        CONFIG: json_text(network_settings(config)),
        GENERATION: json_text(generation_settings(config, ids, generation)),
        PREPROCESSOR: json_text(preprocessor_settings(config)),
    }
    return texts, copies, notes + tokenizer_notes


def tokenizer_files(model: Model) -> Files:
    """The source's own where they are whole. There is always a tokenizer.json and a tokenizer_config.json."""
    tokenizer, own = tokenizer_of(model), model.config.tokenizer
    copies = {path.name: path for path in tokenizer.files if path.name in COMPANIONS}
    if WHOLE in copies and SETTINGS in copies:
        return {}, copies, []
    texts = tokenizer_texts(tokenizer)
    if WHOLE in copies:
        texts = {SETTINGS: texts[SETTINGS]}
    notes = []
    if own is None and not model.assumes("tokenizer"):
        assumed = tokenizer_assumption(model.config)
        notes.append(f"The tokenizer is {assumed.value}: {assumed.reason}. To give another: {assumed.override}.")
    return texts, {name: path for name, path in copies.items() if name not in texts}, notes


def network_settings(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "is_encoder_decoder": True,
        "vocab_size": config.vocabulary,
        "num_mel_bins": config.features.mels,
        "d_model": config.width,
        "activation_function": config.activation,
        "tie_word_embeddings": config.tied,
        "max_source_positions": config.encoder.positions,
        "max_target_positions": config.decoder.positions,
    }
    for side, stack in (("encoder", config.encoder), ("decoder", config.decoder)):
        settings[f"{side}_layers"] = stack.layers
        settings[f"{side}_attention_heads"] = stack.heads
        settings[f"{side}_ffn_dim"] = stack.hidden
    # The class's own defaults are an English model's, and lie outside a small vocabulary.
    end, start = (config.ids.end, config.ids.start) if config.ids else (0, 0)
    settings |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end)
    settings |= {"decoder_start_token_id": start, "begin_suppress_tokens": None}
    width = config.carried.get(CONFIG, {}).get("median_filter_width", 7)
    return settings | {"median_filter_width": width}


def generation_settings(config: Config, ids: SpecialIds, generation: Generation) -> dict[str, Any]:
    settings: dict[str, Any] = {
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids.end),
        "decoder_start_token_id": ids.start,
        "no_timestamps_token_id": ids.no_timestamps,
        "prev_sot_token_id": ids.previous,
        "is_multilingual": bool(ids.languages),
        "max_length": config.decoder.positions,
        "max_initial_timestamp_index": _LATEST_START,
        "return_timestamps": False,
        "suppress_tokens": list(generation.suppressed or ()),
        "begin_suppress_tokens": list(generation.suppressed_first or ()),
        "alignment_heads": [list(pair) for pair in generation.alignment_heads or ()],
    }
    if ids.languages:
        settings["lang_to_id"] = {f"<|{code}|>": token for code, token in ids.languages.items()}
        settings["task_to_id"] = {"transcribe": ids.transcribe, "translate": ids.translate}
        settings["task"] = "translate" if generation.translate else "transcribe"
        if generation.language:
            settings["language"] = f"<|{generation.language}|>"
    return settings


def preprocessor_settings(config: Config) -> dict[str, Any]:
    features = config.features
    seconds = features.window_samples / features.sample_rate
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "processor_class": "WhisperProcessor",
        "feature_size": features.mels,
        "sampling_rate": features.sample_rate,
        "n_fft": features.fft_samples,
        "hop_length": features.hop_samples,
        "chunk_length": int(seconds) if seconds.is_integer() else seconds,
        "n_samples": features.window_samples,
        "nb_max_frames": features.frames,
        "padding_side": "right",
        "padding_value": 0.0,
        "return_attention_mask": False,
    }
