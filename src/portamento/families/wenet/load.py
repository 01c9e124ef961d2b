"""Load a checkpoint into our PyTorch or Paddle model by its own names, and drive either through one function."""

import re
from typing import Any

from portamento import extras
from portamento.backends.harness import Harness
from portamento.backends.live import runner_for
from portamento.families.wenet.config import CMVN
from portamento.families.wenet.parts import AUXILIARY
from portamento.model import Model, Runner
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32, is_float

_UNUSED = re.compile(r".*\.(concat_linear\d?\.\w+|pe|num_batches_tracked)")


def _state(model: Model) -> dict[str, Array]:
    arrays = {name: tensor.read() for name, tensor in model.checkpoint.items() if not _UNUSED.fullmatch(name)}
    arrays |= dict(zip((f"{CMVN}.mean", f"{CMVN}.istd"), model.config._cmvn or (), strict=False))
    return {
        name: values.astype(FLOAT32, copy=False) if is_float(values.dtype) else values
        for name, values in arrays.items()
    }


def load(model: Model) -> Any:
    if model.layout == "paddle":
        paddle = extras.require("paddle", "running a Paddle model")
        from portamento.families.wenet import paddle_net

        random = paddle.get_rng_state()
        network = paddle_net.AsrModel(model.config)
        paddle.set_rng_state(random)
        state = _state(model)
        for name, tensor in network.state_dict().items():
            tensor.set_value(state.pop(name))
        assert not state
    else:
        torch = extras.require("torch", "running a WeNet model")
        from portamento.backends.torch.runner import to_torch
        from portamento.families.wenet import torch_net

        with torch.device("meta"):
            network = torch_net.AsrModel(model.config)
        counters = {name: torch.tensor(0) for name in network.state_dict() if name.endswith("num_batches_tracked")}
        network.load_state_dict(
            {name: to_torch(values) for name, values in _state(model).items()} | counters, assign=True
        )
    network.eval()
    return network


def _forward(network: Any, **inputs: Any) -> dict[str, Any]:
    """The inputs' names say what is wanted: a step of a stream, the decoders alone, or the whole model."""
    if "chunk" in inputs:
        counts = {key: int(inputs.pop(key)) for key in ("offset", "required_cache_size")}
        hidden, att_cache, cnn_cache = network.encoder.forward_chunk(**inputs, **counts)
        return {
            "ctc_log_probs": network.ctc(hidden),
            "encoder_out": hidden,
            "att_cache": att_cache,
            "cnn_cache": cnn_cache,
        }
    if "encoder_out" in inputs:
        decoded = network.decode(inputs["targets"], inputs["target_lengths"], inputs["encoder_out"])
        return {
            name: logits for name, (logits, _) in zip(("decoder_logits", "r_decoder_logits"), decoded, strict=False)
        }
    outputs = network(**inputs)
    outputs.pop("accuracy", None)  # a count of arg-maxes, which a near-tie can change
    return dict(outputs)


def runner(model: Model, device: str | None) -> Runner:
    paths = {name[:end] for name in model.config.shapes() for end, char in enumerate(name) if char == "."}
    paths -= {"encoder.embed.out", "encoder.embed.conv"}
    network = load(model)
    framework, library = ("paddle", "PaddleSpeech") if model.layout == "paddle" else ("torch", "WeNet")
    description = f"Portamento's stand-in for {library}, on {framework} {extras.versions()[framework]}"
    layers = {path: (path, path) for path in paths}
    harness = Harness(
        description, True, device=device, forward=_forward, layers=layers, owned=True, auxiliary=AUXILIARY
    )
    return runner_for(network, harness)
