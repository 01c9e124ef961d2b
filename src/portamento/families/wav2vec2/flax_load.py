"""Load and drive the Flax model, from a checkpoint's own names."""

import re
from typing import Any

import jax
from flax import nnx

from portamento.backends.flax.runner import JaxRunner, dotted
from portamento.backends.modules import Harness
from portamento.families.wav2vec2.flax_net import Wav2Vec2
from portamento.families.wav2vec2.layouts import Naming
from portamento.families.wav2vec2.paths import tapped
from portamento.model import Arrays, Model, Runner
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32

# A narrow network runs four seconds of padding in far less time than it takes to compile another length.
_NARROW_CHANNELS = 128
_NARROW_BUCKET = 65_536  # samples


def load(model: Model, naming: Naming) -> Wav2Vec2:
    def build() -> Wav2Vec2:
        return Wav2Vec2(model.config, naming.base[:-1], naming.head, model.front_end)

    network = nnx.eval_shape(build)
    for path, variable in nnx.iter_graph(network):
        if isinstance(variable, nnx.Param):
            stored = model.checkpoint[naming.outer + dotted(path)].read()
            variable.set_value(jax.device_put(stored.astype(FLOAT32, copy=False)))
    return network


def runner(model: Model, naming: Naming, device: str | None) -> Runner:
    config = model.config

    def forward(network: Wav2Vec2, audio: Any, lengths: Any = None) -> dict[str, Any]:
        return {"logits" if config.head else "hidden": network(audio, lengths)}

    def crop(role: str, values: Array, inputs: Arrays) -> Array:
        conv = re.match(r"feature_extractor\.conv_layers\.(\d+)", role)
        return values[:, : config.frames(inputs["audio"].shape[1], int(conv[1]) + 1 if conv else None)]

    def loaded() -> Wav2Vec2:
        network = load(model, naming)
        if max(*config.conv_widths, config.width) <= _NARROW_CHANNELS:
            network.shortest_bucket = _NARROW_BUCKET
        return network

    layers = {path: (path, role) for role, path in tapped(naming, config).items()}
    return JaxRunner(loaded(), Harness(device=device, forward=forward, layers=layers, crop=crop, load=loaded))
