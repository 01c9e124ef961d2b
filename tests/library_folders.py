"""Tiny transformers folders, saved with their processors as a user's are."""

import json

import torch
import transformers
from safetensors.torch import save_file

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"abcdefghij"]
LANGUAGES = {"eng": LETTERS, "fra": [*LETTERS[:5], *"éèçàxyz"], "rus": ["а", "б", "в", *LETTERS[:5], *"гдежзийкл"]}
TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
WAV2VEC2 = TRANSFORMER | {
    "conv_dim": (8, 8),
    "conv_kernel": (40, 20),
    "conv_stride": (20, 16),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "vocab_size": len(LETTERS),
    "classifier_proj_size": 8,
}
LAYER_NORM = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}


def shaken(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(noise * weight[0].numel() ** -0.5 if weight.squeeze().ndim > 1 else weight + 0.1 * noise)
    return model.eval()


def saved(folder, name, **settings):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = shaken(kind(kind.config_class(**settings)))
    model.save_pretrained(folder)
    return model


def ids_of(tokens):
    return {token: index for index, token in enumerate(tokens)}


def vocabulary(folder, ids):
    (folder / "vocab.json").write_text(json.dumps(ids))
    return str(folder / "vocab.json")


def classifier(folder):
    saved(folder, "Wav2Vec2ForSequenceClassification", **WAV2VEC2, id2label=dict(enumerate(["yes", "no", "up"])))
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained(folder)
    return folder


def mms(folder):
    """Its French adapter is a safetensors file, and its Russian one a pickle."""
    model = saved(folder, "Wav2Vec2ForCTC", **WAV2VEC2, **LAYER_NORM, adapter_attn_dim=4)
    tables = vocabulary(folder, {language: ids_of(tokens) for language, tokens in LANGUAGES.items()})
    tokenizer = transformers.Wav2Vec2CTCTokenizer(tables, target_lang="eng")
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
    for seed, (language, tokens) in enumerate(LANGUAGES.items(), 1):
        model.lm_head = torch.nn.Linear(16, len(tokens))
        state = {name: tensor.detach() for name, tensor in shaken(model, seed)._get_adapters().items()}
        if language == "rus":
            torch.save(state, folder / f"adapter.{language}.bin")
        else:
            save_file(state, folder / f"adapter.{language}.safetensors")
    return folder


def parakeet(folder):
    """Its pieces include the two bytes of é."""
    from tokenizers import Tokenizer, decoders, models

    pieces = ["<unk>", "▁", "▁a", "▁the", "s", "ing", "<0xC3>", "<0xA9>", "b", "<pad>"]
    encoder = TRANSFORMER | {"num_mel_bins": 16, "subsampling_factor": 4, "subsampling_conv_channels": 4}
    saved(folder, "ParakeetForCTC", vocab_size=len(pieces), pad_token_id=len(pieces) - 1, encoder_config=encoder)
    backend = Tokenizer(models.BPE(ids_of(pieces), [], unk_token="<unk>", byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")
    extractor = transformers.ParakeetFeatureExtractor(feature_size=16)
    transformers.ParakeetProcessor(extractor, tokenizer).save_pretrained(folder)
    return folder


def voice(folder, letters="абвгдежзиклмн"):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "ffn_dim": 8, "flow_size": 8, "spectrogram_bins": 9}
    sizes |= {"upsample_initial_channel": 8, "upsample_rates": [4], "upsample_kernel_sizes": [8]}
    sizes |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]], "depth_separable_num_layers": 1}
    sizes |= {"prior_encoder_num_flows": 1, "prior_encoder_num_wavenet_layers": 1, "duration_predictor_num_flows": 2}
    tokens = ["<pad>", "<unk>", " ", *letters]
    saved(folder, "VitsModel", vocab_size=len(tokens), num_speakers=3, speaker_embedding_size=4, **sizes)
    transformers.VitsTokenizer(vocabulary(folder, ids_of(tokens)), phonemize=False).save_pretrained(folder)
    return folder
