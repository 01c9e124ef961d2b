"""A Whisper model's config, in the words of transformers' three files of settings."""

from typing import Any

from portamento.families.whisper.config import Config, Generation
from portamento.families.whisper.ids import LANGUAGES, SpecialIds
from portamento.families.whisper.transformers.reading import CLASS, saved_of

_LATEST_START = 50  # timestamps


def config_json(config: Config) -> dict[str, Any]:
    """The source's own, if it has one, with what --set or the weights have overruled."""
    saved, settled = saved_of(config), network_settings(config)
    if saved is None or saved.settings is None:
        return settled
    stated = {key: value for key, value in saved.settings.items() if key != "_name_or_path"}
    usual: dict[str, Any] = {"tie_word_embeddings": True, "activation_function": "gelu"}
    usual |= dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 6)
    return stated | {key: settled[key] for key, default in usual.items() if stated.get(key, default) != settled[key]}


def network_settings(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "architectures": [CLASS],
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
    return settings | {"decoder_start_token_id": start, "begin_suppress_tokens": None}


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
        if code := generation.language:  # transformers knows a fine-tune's own language only by its token
            settings["language"] = code if code in LANGUAGES else f"<|{code}|>"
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
