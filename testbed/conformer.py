"""WeNet experiment folders with random weights."""

from pathlib import Path

import yaml

AISHELL_2021 = {
    "input_dim": 80,
    "output_dim": 4233,
    "cmvn_file": "exp/conformer/global_cmvn",
    "collate_conf": {"feature_extraction_conf": {"feature_type": "fbank", "mel_bins": 80}},
    "encoder": "conformer",
    "encoder_conf": {"output_size": 256, "attention_heads": 4, "linear_units": 2048, "num_blocks": 12},
    "decoder": "transformer",
    "decoder_conf": {"attention_heads": 4, "linear_units": 2048, "num_blocks": 6},
    "model_conf": {"ctc_weight": 0.3, "lsm_weight": 0.1},
}
STREAMING = {"causal": True, "use_dynamic_chunk": True, "cnn_module_kernel": 8, "cnn_module_norm": "layer_norm"}


def u2pp(width=256, layers=12, units=4233, hidden=2048, heads=4, **encoder):
    sizes = {"attention_heads": heads, "linear_units": hidden}
    return {key: value for key, value in AISHELL_2021.items() if key != "collate_conf"} | {
        "output_dim": units,
        "dataset_conf": {"fbank_conf": {"num_mel_bins": 80}},
        "encoder_conf": {"output_size": width, "num_blocks": layers} | sizes | STREAMING | encoder,
        "decoder": "bitransformer",
        "decoder_conf": sizes | dict.fromkeys(("num_blocks", "r_num_blocks"), max(layers // 4, 1)),
        "model_conf": {"ctc_weight": 0.3, "lsm_weight": 0.1, "reverse_weight": 0.3},
    }


def experiment(folder, settings, units=None) -> Path:
    """Weights have torch's own initial values, with every vector moved off its default."""
    import torch

    from portamento.families.wenet.network_config import config_of
    from portamento.families.wenet.torch_net import AsrModel
    from portamento.model import LoadOptions
    from portamento.tensors import Checkpoint, ops
    from portamento.tensors.dtypes import FLOAT32

    folder = Path(folder)
    folder.mkdir(parents=True)
    relative = (
        settings["encoder"] == "conformer"
        and settings["encoder_conf"].get("pos_enc_layer_type", "rel_pos") == "rel_pos"
    )
    marks = dict.fromkeys(["encoder.global_cmvn.mean", *["linear_pos.weight"] * relative], ops.constant((), FLOAT32))
    config = config_of(settings, Checkpoint(marks, "torch", folder), marks, "wenet", LoadOptions())[0]
    torch.manual_seed(0)
    state = AsrModel(config).state_dict()
    for name, tensor in state.items():
        if tensor.ndim == 1:
            tensor += 0.1 * (torch.rand_like(tensor) if name.endswith("var") else torch.randn_like(tensor))
    state["encoder.global_cmvn.mean"] += 12
    state["encoder.global_cmvn.istd"] *= 0.25
    if "collate_conf" in settings:
        unused = [f"encoder.encoders.{n}.concat_linear" for n in range(config.encoder.layers)]
        unused += [f"decoder.decoders.{n}.concat_linear{k}" for n in range(config.decoder.layers) for k in (1, 2)]
        for name in unused:
            state |= {f"{name}.{k}": t for k, t in torch.nn.Linear(2 * config.width, config.width).state_dict().items()}
    torch.save(state, folder / "final.pt")
    (folder / "train.yaml").write_text(yaml.safe_dump(settings))
    units = units or ["<blank>", "<unk>", *(chr(0x4E00 + n) for n in range(config.units - 3)), "<sos/eos>"]
    (folder / "units.txt").write_text("".join(f"{unit} {n}\n" for n, unit in enumerate(units)), encoding="utf-8")
    return folder


def long_speech(path, minutes) -> None:
    import numpy as np
    import soundfile

    from portamento.speech.audio import bundled_clip

    soundfile.write(path, np.resize(bundled_clip(16_000).samples, int(float(minutes) * 60 * 16_000)), 16_000)


def make(folder, kind) -> None:
    experiment(folder, AISHELL_2021 if kind == "2021" else u2pp())
