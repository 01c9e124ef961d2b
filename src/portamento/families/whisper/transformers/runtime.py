"""Run a Whisper model in transformers itself."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import transformers

from portamento.backends.harness import Harness
from portamento.backends.torch import pretrained
from portamento.backends.torch.runner import TorchRunner, from_torch, to_torch
from portamento.errors import PortamentoError, some
from portamento.families.whisper.loading import as_loaded
from portamento.families.whisper.runtime import Runtime, Step
from portamento.families.whisper.standard import tokenizer_of
from portamento.model import LoadedModel, Model
from portamento.model.decoder import Encoded
from portamento.tensors import Array


def network_of(model: Model) -> Any:
    checkpoint = model.checkpoint
    from_folder = model.as_saved and not model.edited and pretrained.is_plain_folder(checkpoint)
    weights = checkpoint.path.parent if from_folder else {n: to_torch(t.read()).float() for n, t in checkpoint.items()}
    kind = transformers.WhisperForConditionalGeneration
    network, missing, _ = pretrained.load_transformers(kind, model.config.carried["config.json"], weights)
    if missing:
        raise PortamentoError(f"transformers finds no weights for {some(missing)}", "Check the folder's config.json.")
    return network


class InTransformers(Runtime):
    def __init__(self, model: Model, runner: TorchRunner) -> None:
        super().__init__(model.config, model.config.ids, cache(partial(tokenizer_of, model)))
        self.description = runner.description
        self._runner = runner

    def encode(self, features: Array) -> Encoded:
        with torch.no_grad():
            return self._runner.model.model.encoder(to_torch(features)[None]).last_hidden_state

    def _run(self, tokens: Sequence[int], encoded: Encoded, **cached: Any) -> Any:
        with torch.no_grad():
            return self._runner.model(decoder_input_ids=torch.tensor([tokens]), encoder_outputs=(encoded,), **cached)

    def steps(self, encoded: Encoded) -> Step:
        kept = None

        def step(tokens: Sequence[int]) -> Array:
            nonlocal kept
            result = self._run(tokens, encoded, past_key_values=kept, use_cache=True)
            kept = result.past_key_values
            return from_torch(result.logits[0, -1])

        return step

    def forced(self, encoded: Encoded, opening: Sequence[int], written: Sequence[int]) -> Array:
        return from_torch(self._run([*opening, *written[:-1]], encoded, use_cache=False).logits[0, -len(written) :])


def _runner(model: Model, device: str | None) -> TorchRunner:
    network = network_of(model)
    description = f"transformers {transformers.__version__} {type(network).__name__}"
    layers = {path: (path, path.removeprefix("model.")) for path, _ in network.named_modules() if path}
    harness = Harness(description, device=device, owned=True, layers=layers, load=partial(network_of, model))
    return TorchRunner(network, harness)


def loaded(model: Model, device: str | None) -> LoadedModel:
    runner = _runner(model, device)
    decoder = InTransformers(model, runner) if model.config.ids else None
    return as_loaded(runner, model.config, decoder, model.assumptions)


def runtime(model: Model, threads: int) -> Runtime:
    if threads:
        torch.set_num_threads(threads)
    return InTransformers(model, _runner(model, None))
