"""Small Whisper models, and conversions of them that share nothing with ours."""

import json
from dataclasses import asdict

import numpy as np
import torch
import transformers
import whisper
from ggml_files import openai_name

from portamento.speech.audio import bundled_clip
from testbed.whisper_models import narrow

TOKENS = [50258, 50260, 50359, 50363, 400, 2000, 13]
SPEECH = bundled_clip(16_000).samples
FEATURES = whisper.log_mel_spectrogram(whisper.pad_or_trim(torch.tensor(SPEECH)))[None]


def shallow(folder, **changes):
    return narrow(folder, encoder_layers=1, decoder_layers=2, **changes)


def in_transformers(folder):
    return transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)


def logits_of(folder):
    with torch.no_grad():
        return in_transformers(folder)(FEATURES, decoder_input_ids=torch.tensor([TOKENS])).logits.numpy()


def with_positions(folder, change):
    model = in_transformers(shallow(folder))
    table = model.model.encoder.embed_positions.weight
    table.data = change(table.data).float()
    generation = (folder / "generation_config.json").read_text()
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(generation)
    return folder


def with_trained_positions(folder, spread):
    noise = np.random.default_rng(0).normal(0, spread, (1500, 64))
    return with_positions(folder, lambda table: table + torch.tensor(noise))


def with_added_token(folder):
    shallow(folder, vocab_size=51_866)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["[laughs]"])
    tokenizer.save_pretrained(folder)
    return folder


def renamed_for_openai(folder):
    """What the usual scripts make: they rename, and drop the output layer."""
    model = in_transformers(folder)
    state = {openai_name(name): tensor for name, tensor in model.state_dict().items()}
    del state["proj_out.weight"]
    config = model.config
    encoder = (1500, config.d_model, config.encoder_attention_heads, config.encoder_layers)
    decoder = (448, config.d_model, config.decoder_attention_heads, config.decoder_layers)
    dims = whisper.ModelDimensions(config.num_mel_bins, *encoder, config.vocab_size, *decoder)
    return {"dims": asdict(dims), "model_state_dict": state}


def saved_by_mlx(source, folder, **quantization):
    """As MLX's own converter has it: the parameters of an mlx-whisper model in float16."""
    import mlx.core as mx
    from mlx import nn
    from mlx.utils import tree_flatten
    from mlx_whisper.whisper import ModelDimensions, Whisper

    checkpoint = renamed_for_openai(source)
    model = Whisper(ModelDimensions(**checkpoint["dims"]))
    weights = []
    for name, tensor in checkpoint["model_state_dict"].items():
        values = mx.array((tensor.transpose(1, 2) if tensor.ndim == 3 else tensor).half().contiguous().numpy())
        if name != "encoder.positional_embedding":
            weights.append((name.replace("mlp.0", "mlp1").replace("mlp.2", "mlp2"), values))
    model.load_weights(weights, strict=False)
    config = checkpoint["dims"] | {"model_type": "whisper"}
    if quantization:
        nn.quantize(model, **quantization)
        config["quantization"] = quantization
    folder.mkdir()
    mx.save_safetensors(str(folder / "weights.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
