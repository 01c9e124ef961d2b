"""Read a runtime's file back into our own network, where its layers can be seen."""

from collections.abc import Sequence
from functools import cache, partial

from portamento import extras
from portamento.backends.harness import Harness
from portamento.errors import PortamentoError
from portamento.families.whisper.config import Config
from portamento.families.whisper.layout import Layout
from portamento.families.whisper.loading import as_loaded
from portamento.families.whisper.roles import roles_of
from portamento.families.whisper.runtime import Step, WhisperRuntime
from portamento.families.whisper.standard import tokenizer_of
from portamento.model import LoadedModel, Model
from portamento.model.decoder import Encoded
from portamento.tensors import Array, Tensors

torch = extras.require("torch", "comparing this Whisper model's layers")

from portamento.backends.torch.runner import TorchRunner, from_torch, to_torch  # noqa: E402
from portamento.families.whisper.torch_net import ACTIVATIONS, Cache, Whisper  # noqa: E402


def network_of(config: Config, tensors: Tensors) -> Whisper:
    """`tensors` have the names of an openai-whisper checkpoint, and `proj_out.weight` if the model is untied."""
    if config.activation not in ACTIVATIONS:
        raise PortamentoError(
            f"the activation {config.activation} can't be run", f"These can: {', '.join(ACTIVATIONS)}."
        )
    state = {
        f"{name}.weight" if name.endswith("positional_embedding") else name: to_torch(tensor.read()).float()
        for name, tensor in tensors.items()
    }
    tied = "proj_out.weight" not in state
    with torch.device("meta"):
        network = Whisper(config)
    network.load_state_dict({"proj_out.weight": state["decoder.token_embedding.weight"]} | state, assign=True)
    if tied:
        network.proj_out.weight = network.decoder.token_embedding.weight
    return network.eval()


class StandIn(WhisperRuntime):
    stand_in = True

    def __init__(self, model: Model, runner: TorchRunner) -> None:
        super().__init__(model.config, model.config.ids, cache(partial(tokenizer_of, model)))
        self.description = runner.description
        self._runner = runner

    def encode(self, features: Array) -> Encoded:
        with torch.no_grad():
            return self._runner.model.encoder(to_torch(features)[None])

    def _logits(self, tokens: Sequence[int], encoded: Encoded, kept: Cache | None, rows: int) -> Array:
        network = self._runner.model
        with torch.no_grad():
            return from_torch(network.proj_out(network.decoder(torch.tensor([tokens]), encoded, kept)[0, -rows:]))

    def steps(self, encoded: Encoded) -> Step:
        kept: Cache = {}
        return lambda tokens: self._logits(tokens, encoded, kept, 1)[0]

    def forced(self, encoded: Encoded, opening: Sequence[int], written: Sequence[int]) -> Array:
        return self._logits([*opening, *written[:-1]], encoded, None, len(written))


def loaded(model: Model, layout: Layout, device: str | None) -> LoadedModel:
    load = partial(network_of, model.config, layout.stand_in_state(model))
    description = f"Portamento's stand-in for {layout.library}, on torch {torch.__version__}"
    layers = {path: (role, role) for path, role in roles_of(model.config).items()}
    runner = TorchRunner(load(), Harness(description, True, device=device, owned=True, layers=layers, load=load))
    return as_loaded(runner, model.config, StandIn(model, runner) if model.config.ids else None, model.assumptions)
