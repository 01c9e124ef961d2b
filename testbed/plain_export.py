"""wav2vec2 in ONNX, as people export it by themselves."""

import warnings


def export_plainly(source, path) -> None:
    import torch
    from transformers import Wav2Vec2ForCTC

    names = {"input_names": ["audio"], "output_names": ["logits"], "dynamic_axes": {"audio": {0: "batch", 1: "time"}}}
    model = Wav2Vec2ForCTC.from_pretrained(source)
    # The quantiser needs every conv's weight as a constant.
    torch.nn.utils.parametrize.remove_parametrizations(model.wav2vec2.encoder.pos_conv_embed.conv, "weight")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, torch.zeros(1, 16_000), path, dynamo=False, **names)
