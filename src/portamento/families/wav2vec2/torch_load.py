"""Load a PyTorch-side checkpoint into its own library's class, or into our stand-in. No recipe is used here."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from portamento import extras
from portamento.backends.modules import Harness
from portamento.backends.torch import pretrained
from portamento.backends.torch.runner import TorchRunner, to_torch
from portamento.errors import PortamentoError, some
from portamento.families.wav2vec2 import torchaudio_files, transformers_files
from portamento.families.wav2vec2.config import MASK_EMBEDDING, Config
from portamento.families.wav2vec2.layouts import Naming, naming_for
from portamento.families.wav2vec2.paths import module_paths, tapped
from portamento.families.wav2vec2.torch_net import Wav2Vec2
from portamento.formats.text import read_settings
from portamento.model import Arrays, Model, Runner

State = dict[str, torch.Tensor]

_SPELLINGS = (
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
)


def _own_state(model: Model, naming: Naming) -> State:
    return {name.removeprefix(naming.outer): to_torch(t.read()).float() for name, t in model.checkpoint.items()}


def _take_weight_norm(state: State, conv: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The positional conv's gain and direction, however they are spelled."""
    for gain, direction in _SPELLINGS:
        if f"{conv}.{gain}" in state:
            return state.pop(f"{conv}.{gain}"), state.pop(f"{conv}.{direction}")
    folded = state.pop(f"{conv}.weight")
    return folded.double().norm(dim=(0, 1), keepdim=True).float(), folded


def stand_in_state(model: Model, naming: Naming) -> State:
    """The stand-in's tensors, each fetched by the name that the library gives it."""
    own, paths = _own_state(model, naming), module_paths(naming, model.config)
    conv = paths["encoder.pos_conv_embed.conv"]
    gain, direction = _take_weight_norm(own, conv)
    own[f"{conv}.weight"] = (gain * direction / direction.double().norm(dim=(0, 1), keepdim=True)).float()
    state = {
        f"{role}.{leaf}": own[name]
        for role, path in paths.items()
        for leaf in ("weight", "bias")
        if (name := f"{path}.{leaf}") in own
    }
    for role, path in paths.items():
        if role.endswith(".attention"):
            gate = own.get(f"{path}.gru_rel_pos_const", own.get(f"{path}.grep_a"))
            state |= {} if gate is None else {f"{role}.gru_rel_pos_const": gate}
            for leaf in ("weight", "bias"):
                if (packed := own.get(f"{path}.attention.in_proj_{leaf}")) is not None:
                    state |= {
                        f"{role}.{name}_proj.{leaf}": part for name, part in zip("qkv", packed.chunk(3), strict=True)
                    }
    return state


def stand_in(config: Config, state: State) -> Wav2Vec2:
    with torch.device("meta"):
        network = Wav2Vec2(config, projects="feature_projection.projection.weight" in state)
    network.load_state_dict(state, assign=True)
    return network.eval()


def _library_state(model: Model, naming: Naming) -> State:
    """The file's tensors, with only the prefix and the spelling of weight norm brought up to date."""
    state, fresh = _own_state(model, naming), naming_for(naming.layout, model.config)
    conv = module_paths(naming, model.config)["encoder.pos_conv_embed.conv"]
    state |= dict(zip((f"{conv}.{name}" for name in _SPELLINGS[1]), _take_weight_norm(state, conv), strict=True))
    head = {name: state.pop(name) for name in list(state) if name.startswith(f"{naming.head}.")}
    parts = ("feature_extractor.", "feature_projection.", "encoder.", "aux.", MASK_EMBEDDING)
    body = {name.removeprefix(naming.base): tensor for name, tensor in state.items()}
    return head | {fresh.base + name: tensor for name, tensor in body.items() if name.startswith(parts)}


def _torchaudio(library: Any, model: Model, naming: Naming) -> torch.nn.Module:
    name, arguments = torchaudio_files.factory(model.config)
    with torch.device("meta"):
        network = getattr(library.models, name)(**arguments)
    network.load_state_dict(_library_state(model, naming), assign=True)
    return network.eval()


def _transformers(library: Any, model: Model, naming: Naming) -> torch.nn.Module:
    kind = getattr(library, transformers_files.class_name(model.config), None)
    if kind is None:
        raise PortamentoError(f"transformers has no {transformers_files.class_name(model.config)}", "Check the config.")
    checkpoint = model.checkpoint
    if model.as_saved:
        settings = read_settings(checkpoint.path.with_name("config.json"))
    else:
        masked = any(name.endswith(MASK_EMBEDDING) for name in checkpoint)
        settings = transformers_files.describe(model.config, model.vocabulary, masked)
    untouched = model.as_saved and not model.edited
    from_folder = untouched and pretrained.is_plain_folder(checkpoint) and "folded" not in naming.traits
    weights = checkpoint.path.parent if from_folder else _library_state(model, naming)
    network, missing, _ = pretrained.load_transformers(kind, settings, weights)
    if missing := [name for name in missing if not name.endswith(MASK_EMBEDDING)]:
        raise PortamentoError(f"transformers finds no weights for {some(missing)}", "Check the folder's config.json.")
    return network


def load(model: Model, naming: Naming) -> torch.nn.Module:
    loaders = {"torchaudio": _torchaudio, "transformers": _transformers}
    # fairseq would unpickle the checkpoint to build its model, and so run whatever the file names.
    if naming.layout in loaders and (library := extras.optional(naming.layout)):
        return loaders[naming.layout](library, model, naming)
    return stand_in(model.config, stand_in_state(model, naming))


class _Unpadded(TorchRunner):
    def declines(self, inputs: Arrays) -> str:
        padded = "lengths" in inputs and inputs["lengths"].min() < inputs["audio"].shape[1]
        return "torchaudio's WavLM takes no padded batch" if padded else ""


def runner(model: Model, naming: Naming, device: str | None) -> Runner:
    config, network = model.config, load(model, naming)
    stand_in, output = isinstance(network, Wav2Vec2), "logits" if config.head else "hidden"
    unpadded = not stand_in and naming.layout == "torchaudio" and config.architecture == "wavlm"

    def forward(network: Any, audio: torch.Tensor, lengths: torch.Tensor | None = None) -> State:
        if stand_in or naming.layout == "torchaudio":
            return {output: network(audio, None if unpadded else lengths)[0]}
        mask = (
            None if lengths is None else (torch.arange(audio.shape[1], device=audio.device) < lengths[:, None]).long()
        )
        return {output: network(audio, attention_mask=mask)[0]}

    if stand_in:
        layers = {role: (path, role) for role, path in tapped(naming, config).items()}
        description = f"Portamento's stand-in for {naming.layout}, on torch {torch.__version__}"
    else:
        fresh = replace(naming_for(naming.layout, config), head=naming.head)
        layers = {path: (path, role) for role, path in tapped(fresh, config).items()}
        description = f"{naming.layout} {extras.versions()[naming.layout]} {type(network).__name__}"
    caveat = f"{naming.layout}'s group norm counts the padding" if config.extractor_norm == "group" else ""
    again = partial(load, model, naming)
    harness = Harness(description, stand_in, caveat, device, owned=True, forward=forward, layers=layers, load=again)
    return (_Unpadded if unpadded else TorchRunner)(network, harness)
