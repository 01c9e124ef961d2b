"""Run a checkpoint in transformers' own class, or in our stand-in for NeMo. No recipe is used here."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from portamento import extras
from portamento.backends.harness import Harness
from portamento.backends.torch import pretrained
from portamento.backends.torch.runner import TorchRunner, to_torch
from portamento.errors import PortamentoError, some
from portamento.families.parakeet import transformers_config
from portamento.families.parakeet.config import COUNTER, CTC_HEAD, EMBEDDING, JOINT_HEAD, LSTM, SUBSAMPLING, Config
from portamento.families.parakeet.driving import CTC_OUTPUT, FRAME_COUNTS, auxiliary_outputs
from portamento.families.parakeet.layouts import MLX, TRANSFORMERS
from portamento.families.parakeet.torch_net import Parakeet, real_frames
from portamento.formats.text import read_settings
from portamento.model import Arrays, Model, Runner
from portamento.model.transducer import ENCODED
from portamento.tensors import Array

State = dict[str, Tensor]

_IN_TRANSFORMERS = {
    f"{SUBSAMPLING}.conv": "encoder.subsampling.layers",
    f"{SUBSAMPLING}.out": "encoder.subsampling.linear",
    **{f"linear_{part}": f"{part[0]}_proj" for part in ("q", "k", "v", "out")},
    "linear_pos": "relative_k_proj",
    "batch_norm": "norm",
    CTC_HEAD: "ctc_head",
    EMBEDDING: "decoder.embedding",
    LSTM: "decoder.lstm",
    "joint.enc": "encoder_projector",
    "joint.pred": "decoder.decoder_projector",
    JOINT_HEAD: "joint.head",
}
"""What each part of a layer's role is called there."""


def _state(model: Model) -> State:
    stored = {name: to_torch(tensor.read()) for name, tensor in model.checkpoint.items()}
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in stored.items()}


def _from_mlx(state: State) -> State:
    found = {}
    for name, tensor in state.items():
        if lstm := re.fullmatch(r"(.*\.lstm)\.(\d+)\.(Wx|Wh|bias)", name):
            leaf = {"Wx": "weight_ih", "Wh": "weight_hh", "bias": "bias_hh"}[lstm[3]]
            found[f"{lstm[1]}.{leaf}_l{lstm[2]}"] = tensor
            found.setdefault(f"{lstm[1]}.bias_ih_l{lstm[2]}", torch.zeros(len(tensor)))
        else:
            found[name] = tensor.movedim(-1, 1).contiguous() if tensor.ndim > 2 else tensor
    return found


def _own_path(model: Model, role: str) -> str:
    """Where NeMo and MLX keep a layer."""
    others = {CTC_HEAD: "decoder.decoder_layers.0", JOINT_HEAD: "joint.joint_net.1"}
    return others[role] if role in others and f"{role}.weight" not in model.checkpoint else role


def _stand_in(model: Model) -> Parakeet:
    with torch.device("meta"):
        network = Parakeet(model.config)
    stored = _from_mlx(_state(model)) if model.layout == MLX else _state(model)
    state = {}
    for name in network.state_dict():
        layer, _, leaf = name.rpartition(".")
        state[name] = torch.tensor(0) if leaf == COUNTER else stored[f"{_own_path(model, layer)}.{leaf}"]
    network.load_state_dict(state, assign=True)
    return network.eval()


def _in_transformers(model: Model) -> Any:
    library = extras.require("transformers", "running a transformers Parakeet")
    name = transformers_config.CLASSES[transformers_config.kind_of(model.config)]
    if not hasattr(library, name):
        raise extras.missing("transformers", f"running a {name}", f"{library.__version__} is too old to have it")
    untouched = model.as_saved and not model.edited and pretrained.is_plain_folder(model.checkpoint)
    weights = model.checkpoint.path.parent if untouched else _state(model)
    network, missing, _ = pretrained.load_transformers(getattr(library, name), read_settings(model.files[0]), weights)
    if missing := [name for name in missing if not name.endswith(COUNTER)]:
        raise PortamentoError(f"transformers finds no weights for {some(missing)}", "Check the folder's config.json.")
    return network


def load(model: Model) -> Any:
    return _in_transformers(model) if model.layout == TRANSFORMERS else _stand_in(model)


def _drive_stand_in(network: Parakeet, **inputs: Tensor) -> State:
    if ENCODED not in inputs:
        return dict(network(**inputs))
    predicted, (h, c) = network.decoder(inputs["targets"], (inputs["h"], inputs["c"]))
    return {"joint_logits": network.joint(inputs[ENCODED], predicted), "h": h, "c": c}


def _drive_transformers(network: Any, **inputs: Tensor) -> State:
    if ENCODED not in inputs:
        mask = real_frames(inputs["feats_lengths"], inputs["feats"].shape[1]).long()
        result = network.encoder(inputs["feats"], attention_mask=mask)
        encoded, lengths = result.last_hidden_state, result.attention_mask.sum(dim=1)
        scores = {CTC_OUTPUT: network.ctc_head(encoded).log_softmax(dim=-1)} if hasattr(network, "ctc_head") else {}
        return scores | {ENCODED: encoded, FRAME_COUNTS: lengths}
    decoder = network.decoder
    predicted, (h, c) = decoder.lstm(decoder.embedding(inputs["targets"]), (inputs["h"], inputs["c"]))
    heard = network.encoder_projector(inputs[ENCODED])[:, :, None]
    said = decoder.decoder_projector(predicted)[:, None]
    return {"joint_logits": network.joint(encoder_hidden_states=heard, decoder_hidden_states=said), "h": h, "c": c}


def _path_in_transformers(role: str) -> str:
    for own, other in _IN_TRANSFORMERS.items():
        role = role.replace(own, other)
    return role


def _one_table(role: str, values: Array, _: Arrays) -> Array:
    """transformers projects the positions again for each item of a batch."""
    return values[:1] if role.endswith("linear_pos") else values


def runner(model: Model, device: str | None) -> Runner:
    config: Config = model.config
    network = load(model)
    stand_in = isinstance(network, Parakeet)
    if stand_in:
        library = "parakeet-mlx" if model.layout == MLX else "NeMo"
        description = f"Portamento's stand-in for {library}, on torch {torch.__version__}"
        layers = {role: (_own_path(model, role), role) for role in config.layer_paths()}
    else:
        description = f"transformers {extras.versions()['transformers']} {type(network).__name__}"
        layers = {(path := _path_in_transformers(role)): (path, role) for role in config.layer_paths()}
    harness = Harness(
        description,
        stand_in=stand_in,
        device=device,
        owned=True,
        forward=_drive_stand_in if stand_in else _drive_transformers,
        layers=layers,
        crop=None if stand_in else _one_table,
        auxiliary=auxiliary_outputs(config.heads),
        load=partial(load, model),
    )
    return TorchRunner(network, harness)
