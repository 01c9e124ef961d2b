"""A whole model family, as small as one can be. CONTRIBUTING.md walks through it.

A tagger is two linear layers. Its training code saves them as `net.0` and `net.2`. Its made-up runtime, `tagkit`,
wants `hidden` and `scores`, with each matrix as (inputs, outputs).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from portamento.backends.harness import Harness
from portamento.backends.torch.runner import TorchRunner
from portamento.families.family import Family
from portamento.model import LoadedModel, LoadOptions, Model
from portamento.model.facts import typed_choices
from portamento.recipes.conform import conform
from portamento.recipes.ledger import Plan
from portamento.recipes.recipe import Recipe
from portamento.targets.target import Bundle, Job, Target, WeightFile
from portamento.tasks import SIGNAL
from portamento.tensors import Checkpoint

# Each layout's names, into the family's own. Those are the training code's.
RULES = {
    "training": [{"keep": "net.{layer:0|2}.{part:weight|bias}"}],
    "tagkit": [
        {"from": "hidden.kernel", "to": "net.0.weight", "transpose": [1, 0]},
        {"from": "hidden.bias", "to": "net.0.bias"},
        {"from": "scores.kernel", "to": "net.2.weight", "transpose": [1, 0]},
        {"from": "scores.bias", "to": "net.2.bias"},
    ],
}
MARKS = {"training": "net.2.weight", "tagkit": "scores.kernel"}


@dataclass(frozen=True)
class Config:
    features: int
    width: int
    labels: int


def recipe_of(layout: str) -> Recipe:
    return Recipe.model_validate({"version": 1, "rules": RULES[layout]})


class InTraining(torch.nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, scores = torch.nn.Linear(config.features, config.width), torch.nn.Linear(config.width, config.labels)
        self.net = torch.nn.Sequential(hidden, torch.nn.ReLU(), scores)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.net(features)


class Dense(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.kernel = torch.nn.Parameter(torch.empty(inputs, outputs))
        self.bias = torch.nn.Parameter(torch.empty(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.kernel + self.bias


class InTagkit(torch.nn.Module):
    """It reads tagkit's own names, with no recipe, so that a wrong recipe can't be wrong on both sides."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.hidden = Dense(config.features, config.width)
        self.scores = Dense(config.width, config.labels)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.scores(self.hidden(features).relu())


class TaggerFamily(Family):
    name = "tagger"

    def layout_of(self, checkpoint: Checkpoint) -> str | None:
        return next((layout for layout, mark in MARKS.items() if mark in checkpoint), None)

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        typed_choices(load_options.settings, {}, "--set", "a tagger")
        layout = self.layout_of(checkpoint)
        tensors = recipe_of(layout).apply(checkpoint).tensors
        width, features = tensors["net.0.weight"].shape
        config = Config(features, width, labels=tensors["net.2.weight"].shape[0])
        expected = {name: tuple(tensor.shape) for name, tensor in InTraining(config).state_dict().items()}
        conform(tensors, expected, checkpoint.path, "a tagger")
        return Model(self.name, layout, checkpoint, config, front_end=None)

    def canonical(self, model: Model) -> Plan:
        return recipe_of(model.layout).apply(model.checkpoint)

    def load(self, model: Model) -> torch.nn.Module:
        network = InTraining(model.config) if model.layout == "training" else InTagkit(model.config)
        network.load_state_dict({name: torch.tensor(tensor.read()) for name, tensor in model.checkpoint.items()})
        return network.eval()

    def loaded(self, model: Model, device: str | None = None) -> LoadedModel:
        harness = Harness(f"a tagger in the {model.layout} layout", stand_in=True, device=device, owned=True)
        features = np.random.default_rng(0).standard_normal((2, 50, model.config.features), np.float32)
        return LoadedModel(TorchRunner(self.load(model), harness), SIGNAL, examples=({"features": features},))

    def exporters(self) -> Sequence[Target]:
        return [Target("tagkit", self._plan_for_tagkit)]

    def _plan_for_tagkit(self, job: Job) -> Bundle:
        canonical = self.canonical(job.model)
        plan = canonical.then(recipe_of("tagkit").inverse().apply(canonical.tensors))
        return Bundle(plan, [WeightFile("model.safetensors", "safetensors", plan.tensors)])
