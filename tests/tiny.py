"""Small wav2vec2-family models, built by their own libraries."""

import json

import torch
import torchaudio
import transformers
from support import shaken

LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
CONVS = [(16, 10, 5), (16, 3, 2), (16, 3, 2), (16, 3, 2), (16, 3, 2), (16, 2, 2), (16, 2, 2)]


def torchaudio_model(norm="layer", labels=31, heads=2, width=128):
    torch.manual_seed(0)
    first = norm == "layer"
    arguments = (f"{norm}_norm", CONVS, first, width, 0.0, 16, 4, 2, heads, 0.0, 48, 0.0, 0.0, first, 0.0, labels)
    return shaken(torchaudio.models.wav2vec2_model(*arguments))


def torchaudio_file(path, **settings):
    torch.save(torchaudio_model(**settings).state_dict(), path)
    return path


def transformers_model(kind="Wav2Vec2ForCTC", **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    sizes |= {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
    return shaken(kind(kind.config_class(**sizes | {"initializer_range": 0.2} | settings)))


def saved_transformers(folder, kind="Wav2Vec2ForCTC", **settings):
    model = transformers_model(kind, **settings)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_normalize": True, "sampling_rate": 16_000}))
    return model
