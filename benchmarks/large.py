"""A random wav2vec2 of 6 GB in float32, ported and verified."""

import shutil
from pathlib import Path

from benchmarks.harness import call, goal, portamento, scratch

TARGETS = ("onnx", "torchaudio", "flax")


def make(folder: str) -> None:
    import torch
    from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2ForCTC

    sizes = {"hidden_size": 1920, "intermediate_size": 7680, "num_attention_heads": 16, "num_hidden_layers": 34}
    config = Wav2Vec2Config(**sizes, feat_extract_norm="layer", do_stable_layer_norm=True, conv_bias=True)
    torch.manual_seed(0)
    with torch.device("meta"):
        model = Wav2Vec2ForCTC(config)
    for name, tensor in model.to_empty(device="cpu").named_parameters():
        gain = name.endswith(("norm.weight", "original0"))
        tensor.data.normal_(float(gain), 0.1 if tensor.ndim == 1 or gain else tensor[0].numel() ** -0.5)
    model.save_pretrained(folder)
    Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(folder)


def main(folder: Path) -> None:
    call(make, folder / "source")
    size = sum(file.stat().st_size for file in (folder / "source").iterdir())
    print(f"The source is {size / 1e9:.2f} GB")
    for target in TARGETS:
        usage = portamento("convert", folder / "source", folder / target, "--to", target, "--require", "outputs")
        print(f"  {target:<44}{usage}")
        goal(f"{target}: GB of memory", usage.peak_mib * 2**20 / 1e9, at_most=10)
        shutil.rmtree(folder / target)


if __name__ == "__main__":
    with scratch() as place:
        main(place)
