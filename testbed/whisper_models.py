"""Whisper models to port. They are built and saved by transformers itself."""

import json
import shutil
from pathlib import Path

import torch
import transformers

from portamento.formats.hub import locate
from testbed.weights import shaken

# The Hub's model whose tokenizer and settings go with each vocabulary, and the sizes that narrow models keep.
KINDS = {
    "tiny": ("openai/whisper-tiny", {"encoder_layers": 2, "decoder_layers": 3}),
    "english": ("openai/whisper-tiny.en", {"encoder_layers": 2, "decoder_layers": 3}),
    "turbo": ("openai/whisper-large-v3-turbo", {"encoder_layers": 32, "decoder_layers": 4}),
    "large-v3": ("openai/whisper-large-v3-turbo", {"encoder_layers": 32, "decoder_layers": 32}),
}


def settings_files(name):
    """All of a Hub model but its weights."""
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt"]))
    return [path for path in folder.iterdir() if path.suffix in (".json", ".txt")]


def _save(model, name, folder):
    model.save_pretrained(folder)
    for path in settings_files(name):
        if path.name != "config.json":
            shutil.copyfile(path, folder / path.name)
    return folder


def narrow(folder, kind="tiny", seed=0, **changes):
    """Random weights, 64 wide, with a real vocabulary and OpenAI's encoder positions. `changes` go into its config."""
    name, depths = KINDS[kind]
    stated = json.loads(next(path for path in settings_files(name) if path.name == "config.json").read_text())
    del stated["num_hidden_layers"]  # another name for encoder_layers, which would override it
    sizes = {"d_model": 64, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256, "init_std": 0.1, "torch_dtype": "float32"}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.WhisperConfig(**stated | sizes | depths | changes)
    torch.manual_seed(seed)
    _save(shaken(transformers.WhisperForConditionalGeneration(config), seed), name, folder)
    path = folder / "generation_config.json"
    heads = [[config.decoder_layers - 1, config.decoder_attention_heads - 1], [config.decoder_layers // 2, 0]]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"alignment_heads": heads}))
    return folder


def fine_tuned(folder, name="openai/whisper-tiny", seed=0):
    """A real model, moved a little. The Hub's weights are exact in float16, which would hide a rounding fault."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(locate(name), dtype=torch.float32)
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for path, weight in model.named_parameters():
            if path != "model.encoder.embed_positions.weight":  # which training leaves frozen
                weight *= 1 + 2e-3 * torch.randn(weight.shape, generator=random)
    return _save(model, name, folder)
