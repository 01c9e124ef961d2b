"""One model of each kind that transformers has."""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.architectures.architecture import Architecture, MakeInputs, features, waveform

TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"abcdefghijklmnopqrstuvwxyz'"]
LETTERS = ["<pad>", "<unk>", " ", *"abcdefghijklmnopqrstuvwxyz'"]

TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
WAV2VEC2 = TRANSFORMER | {
    "conv_dim": (16, 16, 16),
    "conv_kernel": (20, 8, 8),
    "conv_stride": (10, 8, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "vocab_size": len(TOKENS),
    "classifier_proj_size": 16,
}
LABELS = {"id2label": dict(enumerate(["yes", "no", "up", "down", "other"]))}
SEANET = {"hidden_size": 16, "num_filters": 4, "upsampling_ratios": [8, 5], "codebook_size": 16, "sampling_rate": 16000}
VOCODER = {
    "upsample_initial_channel": 32,
    "upsample_rates": [4, 4],
    "upsample_kernel_sizes": [8, 8],
    "resblock_kernel_sizes": [3],
    "resblock_dilation_sizes": [[1, 3]],
}
SPEECH = waveform("input_values", 9600)
CODEC = waveform("input_values", 1280, channel=True)


def _entry(
    kind: str, name: str, settings: dict[str, Any], inputs: MakeInputs, processor: Any, free_length: bool = True
) -> Architecture:
    # Classes go by name, since importing each takes time.
    def construct() -> Any:
        module, _, class_name = f"transformers.{name}".rpartition(".")
        model_class = getattr(importlib.import_module(module), class_name)
        return model_class(model_class.config_class(**settings))

    is_public = "." not in name  # a part of a model is saved in no folder of its own
    return Architecture(kind, construct, inputs, processor, from_transformers=is_public, free_length=free_length)


def _extractor(name: str, **settings: Any) -> Callable[[Path], Any]:
    return lambda folder: getattr(transformers, f"{name}FeatureExtractor")(**settings)


def _vocabulary(folder: Path, tokens: list[str], language: str | None = None) -> str:
    ids = {token: index for index, token in enumerate(tokens)}
    path = folder / "vocab.json"
    path.write_text(json.dumps({language: ids} if language else ids))
    return str(path)


def _ctc_processor(folder: Path) -> Any:
    tokenizer = transformers.Wav2Vec2CTCTokenizer(_vocabulary(folder, TOKENS))
    return transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)


def _mms_processor(folder: Path) -> Any:
    tokenizer = transformers.Wav2Vec2CTCTokenizer(_vocabulary(folder, TOKENS, "eng"), target_lang="eng")
    return transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True), tokenizer)


def _bert_processor(folder: Path) -> Any:
    tokenizer = transformers.Wav2Vec2CTCTokenizer(_vocabulary(folder, TOKENS))
    extractor = transformers.SeamlessM4TFeatureExtractor(feature_size=16, num_mel_bins=16)
    return transformers.Wav2Vec2BertProcessor(extractor, tokenizer)


def _parakeet_processor(folder: Path) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = ["<unk>", "▁", *LETTERS[3:], "<pad>"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")
    return transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(feature_size=16), tokenizer)


def _vits_tokenizer(folder: Path) -> Any:
    return transformers.VitsTokenizer(_vocabulary(folder, LETTERS), phonemize=False)


def _text(rng: np.random.Generator, scale: float) -> dict[str, np.ndarray]:
    ids = rng.integers(2, len(LETTERS), (1, round(15 * scale)))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _mels_and_noise(rng: np.random.Generator, scale: float) -> dict[str, np.ndarray]:
    return features("input_features", 24, 16)(rng, scale) | features("noise_sequence", 24, 8)(rng, scale)


def _with_mask(make: MakeInputs) -> MakeInputs:
    def masked(rng: np.random.Generator, scale: float) -> dict[str, np.ndarray]:
        inputs = make(rng, scale)
        (values,) = inputs.values()
        return inputs | {"attention_mask": np.ones(values.shape[:2], np.int64)}

    return masked


RAW = _extractor("Wav2Vec2")
DATA2VEC = WAV2VEC2 | {"num_conv_pos_embeddings": 2, "conv_pos_kernel_size": 5}
CONFORMER = WAV2VEC2 | {"conv_depthwise_kernel_size": 5}
SEW_D = WAV2VEC2 | {"position_buckets": 16}
BERT = TRANSFORMER | {"vocab_size": len(TOKENS), "feature_projection_input_dim": 32, "conv_depthwise_kernel_size": 5}
PARAKEET = {
    "vocab_size": len(LETTERS),
    "pad_token_id": len(LETTERS) - 1,
    "encoder_config": TRANSFORMER | {"num_mel_bins": 16, "subsampling_factor": 4, "subsampling_conv_channels": 8},
}
MMS = WAV2VEC2 | {"adapter_attn_dim": 4, "do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}
AST = TRANSFORMER | LABELS | {"num_mel_bins": 32, "max_length": 100}
WHISPER = LABELS | {
    "d_model": 16,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "num_mel_bins": 16,
    "max_source_positions": 50,
    "classifier_proj_size": 16,
}
XVECTOR = WAV2VEC2 | {
    "tdnn_dim": (16, 16, 32),
    "tdnn_kernel": (5, 3, 1),
    "tdnn_dilation": (1, 2, 1),
    "xvector_output_dim": 16,
}
DIARISER = WAV2VEC2 | {"num_labels": 3, "use_weighted_layer_sum": True}
ENCODEC = SEANET | {"num_lstm_layers": 1, "target_bandwidths": [8.0]}
DAC = {
    "encoder_hidden_size": 4,
    "decoder_hidden_size": 16,
    "downsampling_ratios": [4, 8],
    "n_codebooks": 2,
    "codebook_size": 16,
}
MIMI = TRANSFORMER | SEANET
MIMI |= {"num_key_value_heads": 2, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8}
MIMI |= {"num_quantizers": 3, "upsample_groups": 16, "sliding_window": 20}
UNIVNET = {
    "model_in_channels": 8,
    "model_hidden_channels": 8,
    "num_mel_bins": 16,
    "resblock_kernel_sizes": [3, 3],
    "resblock_stride_sizes": [4, 4],
    "resblock_dilation_sizes": [[1, 3], [1, 3]],
    "kernel_predictor_num_blocks": 1,
    "kernel_predictor_hidden_channels": 8,
}
VITS = VOCODER | {"vocab_size": len(LETTERS), "hidden_size": 16, "num_hidden_layers": 1, "ffn_dim": 32, "flow_size": 16}
VITS |= {"spectrogram_bins": 17, "depth_separable_num_layers": 1, "duration_predictor_num_flows": 2}
VITS |= {"prior_encoder_num_flows": 1, "prior_encoder_num_wavenet_layers": 1, "posterior_encoder_num_wavenet_layers": 1}
# With noise, a file could not be compared with the model in its own runtime.
VITS |= {"noise_scale": 0.0, "noise_scale_duration": 0.0}
MOONSHINE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "encoder_num_hidden_layers": 1,
    "encoder_num_attention_heads": 2,
}
MOONSHINE |= {"decoder_num_attention_heads": 2}

LIBRARY = {
    "data2vec-audio": _entry("CTC", "Data2VecAudioForCTC", DATA2VEC, SPEECH, _ctc_processor),
    "wav2vec2-conformer": _entry("CTC", "Wav2Vec2ConformerForCTC", CONFORMER, SPEECH, _ctc_processor),
    "sew-d": _entry("CTC", "SEWDForCTC", SEW_D, SPEECH, _ctc_processor),
    "w2v-bert": _entry(
        "CTC", "Wav2Vec2BertForCTC", BERT, _with_mask(features("input_features", 30, 32)), _bert_processor
    ),
    "parakeet": _entry(
        "CTC", "ParakeetForCTC", PARAKEET, _with_mask(features("input_features", 100, 16)), _parakeet_processor
    ),
    "mms": _entry("CTC with adapters", "Wav2Vec2ForCTC", MMS, _with_mask(SPEECH), _mms_processor),
    "wav2vec2-classifier": _entry("classifier", "Wav2Vec2ForSequenceClassification", WAV2VEC2 | LABELS, SPEECH, RAW),
    "ast": _entry(
        "classifier",
        "ASTForAudioClassification",
        AST,
        features("input_values", 100, 32),
        _extractor("AST", num_mel_bins=32, max_length=100),
        free_length=False,
    ),
    "whisper-classifier": _entry(
        "classifier",
        "WhisperForAudioClassification",
        WHISPER,
        features("input_features", 100, 16, time_last=True),
        _extractor("Whisper", feature_size=16, chunk_length=1),
        free_length=False,
    ),
    "wavlm-xvector": _entry("speaker embedder", "WavLMForXVector", XVECTOR, SPEECH, RAW),
    "unispeech-sat-diariser": _entry("diarisation", "UniSpeechSatForAudioFrameClassification", DIARISER, SPEECH, RAW),
    "encodec": _entry("codec", "EncodecModel", ENCODEC, CODEC, _extractor("Encodec", sampling_rate=16000)),
    "dac": _entry("codec", "DacModel", DAC, CODEC, _extractor("Dac", hop_length=32)),
    "mimi": _entry("codec", "MimiModel", MIMI, CODEC, _extractor("Encodec", sampling_rate=16000)),
    # SpeechT5's vocoder is published with no processor.
    "hifi-gan": _entry(
        "vocoder", "SpeechT5HifiGan", VOCODER | {"model_in_dim": 16}, features("spectrogram", 24, 16), None
    ),
    "univnet": _entry(
        "vocoder",
        "UnivNetModel",
        UNIVNET,
        _mels_and_noise,
        _extractor("UnivNet", num_mel_bins=16, model_in_channels=8),
    ),
    "vits": _entry("voice", "VitsModel", VITS, _text, _vits_tokenizer),
    "moonshine-encoder": _entry(
        "encoder", "models.moonshine.modeling_moonshine.MoonshineEncoder", MOONSHINE, SPEECH, RAW
    ),
    "hubert": _entry("encoder", "HubertModel", WAV2VEC2, SPEECH, RAW),
}
