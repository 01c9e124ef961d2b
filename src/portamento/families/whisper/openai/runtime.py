"""Run a Whisper model in openai-whisper itself."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import whisper
from whisper.tokenizer import get_tokenizer

from portamento.backends.harness import Harness
from portamento.backends.torch.runner import TorchRunner, from_torch, to_torch
from portamento.families.whisper.config import Config
from portamento.families.whisper.loading import as_loaded
from portamento.families.whisper.openai.dims import dims_of
from portamento.families.whisper.openai.package_runtime import PackageRuntime
from portamento.families.whisper.roles import roles_of
from portamento.families.whisper.runtime import LOGITS, Step
from portamento.model import LoadedModel, Model
from portamento.model.decoder import Encoded
from portamento.model.runner import model_errors
from portamento.tensors import Array, Tensors


def network_of(config: Config, state: Tensors) -> Any:
    """As `whisper.load_model` makes it, which would unpickle the file."""
    with torch.random.fork_rng(devices=[]):
        network = whisper.Whisper(whisper.ModelDimensions(**dims_of(config)))
    for name, tensor in network.state_dict().items():  # one at a time, so that there is never a second model
        tensor.copy_(to_torch(state[name].read()))
    return network.eval()


class InOpenAIWhisper(PackageRuntime):
    def __init__(self, model: Model, runner: TorchRunner) -> None:
        network = runner.model
        super().__init__(model, partial(get_tokenizer, network.is_multilingual, num_languages=network.num_languages))
        self.description = runner.description
        self._runner = runner

    def encode(self, features: Array) -> Encoded:
        with model_errors(), torch.no_grad():
            return self._runner.model.embed_audio(to_torch(features)[None])

    def steps(self, encoded: Encoded) -> Step:
        kept: dict[Any, Any] = {}

        def step(tokens: Sequence[int]) -> Array:
            nonlocal kept
            network = self._runner.model
            kept, hooks = network.install_kv_cache_hooks(kept)
            try:
                with model_errors(), torch.no_grad():
                    return from_torch(network.decoder(torch.tensor([tokens]), encoded, kv_cache=kept)[0, -1])
            finally:  # or they would feed this text's cache into every other run of the network
                for hook in hooks:
                    hook.remove()

        return step

    def forced(self, encoded: Encoded, opening: Sequence[int], written: Sequence[int]) -> Array:
        tokens = torch.tensor([[*opening, *written[:-1]]])
        with model_errors(), torch.no_grad():
            return from_torch(self._runner.model.logits(tokens, encoded)[0, -len(written) :])

    def run_transcribe(self, samples: Array, **options: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # that a GPU goes unused
            return whisper.transcribe(self._runner.model, to_torch(samples), fp16=False, **options)


def _forward(network: Any, input_features: torch.Tensor, decoder_input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    return {LOGITS: network(input_features, decoder_input_ids)}


def _runner(model: Model, state: Tensors, device: str | None) -> TorchRunner:
    load = partial(network_of, model.config, state)
    network = load()
    # The output layer is no module there, but the last step of the decoder.
    roles = roles_of(model.config) | {"decoder": "proj_out"}
    layers = {path: (path, roles[path]) for path, _ in network.named_modules() if path in roles}
    description = f"openai-whisper {whisper.__version__}"
    return TorchRunner(
        network, Harness(description, device=device, owned=True, forward=_forward, layers=layers, load=load)
    )


def loaded(model: Model, state: Tensors, device: str | None) -> LoadedModel:
    runner = _runner(model, state, device)
    decoder = InOpenAIWhisper(model, runner) if model.config.hears_speech else None
    return as_loaded(runner, model.config, decoder, model.assumptions)


def runtime(model: Model, state: Tensors, threads: int) -> InOpenAIWhisper:
    if threads:
        torch.set_num_threads(threads)
    return InOpenAIWhisper(model, _runner(model, state, None))
