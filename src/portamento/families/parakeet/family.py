"""The Parakeet family, as the layers above see it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from portamento import extras
from portamento.errors import PortamentoError
from portamento.families.family import Family
from portamento.families.parakeet import layouts
from portamento.families.parakeet.layouts import MLX, TRANSFORMERS
from portamento.model import Artifact, LoadedModel, LoadOptions, Model, Setting
from portamento.model.transducer import OwnLimit
from portamento.recipes.ledger import Plan
from portamento.targets.target import Target
from portamento.tensors import Checkpoint, Tensors

if TYPE_CHECKING:
    from portamento.families.parakeet.config import Config


def _loader(model: Model) -> ModuleType:
    if model.layout == MLX and extras.optional("parakeet_mlx"):
        from portamento.families.parakeet import mlx_load

        return mlx_load
    if model.layout == MLX and not extras.optional("torch"):
        extras.require("parakeet_mlx", "running an MLX Parakeet")
    extras.require("torch", "running a Parakeet model")
    from portamento.families.parakeet import torch_load

    return torch_load


class ParakeetFamily(Family):
    name = "parakeet"

    def layout_of(self, checkpoint: Checkpoint) -> str | None:
        return layouts.layout_of(checkpoint)

    def _config_of_a_class(self, checkpoint: Checkpoint, load_options: LoadOptions) -> "Config | None":
        """None if only transformers' own class can run it. Raises if its files can't be read."""
        from portamento.families.parakeet import read, sections, transformers_config

        path = read.config_path(checkpoint, TRANSFORMERS, load_options)
        assert path is not None
        try:
            return transformers_config.read_config(checkpoint.path.parent, path).config
        except sections.NotImplementedHere:
            return None

    def defers(self, checkpoint: Checkpoint, load_options: LoadOptions) -> bool:
        try:
            return self.layout_of(checkpoint) == TRANSFORMERS and not self._config_of_a_class(checkpoint, load_options)
        except PortamentoError:
            return False  # reading it says why

    def is_beyond(self, checkpoint: Checkpoint, load_options: LoadOptions) -> bool:
        """A CTC model that no consumer of NeMo's graphs could run is still a right export of its class."""
        from portamento.families.parakeet.limits import obstacles

        if self.layout_of(checkpoint) != TRANSFORMERS:
            return False
        config = self._config_of_a_class(checkpoint, load_options)
        return config is None or (config.ctc and bool(obstacles("onnx", config)))

    def exported_as(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Literal["class", "network"] | None:
        return "class" if self.layout_of(checkpoint) == TRANSFORMERS else None

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        from portamento.families.parakeet.read import read

        return read(checkpoint, str(self.layout_of(checkpoint)), load_options)

    def canonical(self, model: Model) -> Plan:
        from portamento.families.parakeet.choosing import canonical

        return canonical(model)

    def comparable(self, model: Model) -> Tensors:
        tensors = self.canonical(model).tensors
        return {name: tensors[name] for name in model.config.shapes()}

    def artifact(self, model: Model) -> Artifact:
        from portamento.families.parakeet.artifact import ParakeetArtifact

        return ParakeetArtifact(self, model)

    def settings(self, model: Model) -> Mapping[str, Setting]:
        from portamento.families.parakeet.driving import decoding_settings

        return decoding_settings(model.config.encoder.factor, model.config.rules, model.assumes("max_symbols"))

    def load(self, model: Model) -> Any:
        return _loader(model).load(model)

    def loaded(self, model: Model, device: str | None = None) -> LoadedModel:
        from portamento.families.parakeet import driving, own_features

        config: Config = model.config
        runner = _loader(model).runner(model, device)
        features, factor = config.features, config.encoder.factor
        is_tdt = config.transducer is not None and bool(config.transducer.durations)
        limit = OwnLimit(TRANSFORMERS, None) if is_tdt and model.layout == TRANSFORMERS else None
        loaded = driving.loaded_model(runner, features, factor, model.vocabulary, config.rules, config.ctc, limit)
        own = own_features.of_mlx(features) if model.layout == MLX else None
        return replace(loaded, assumptions=model.assumptions, own_features=own)

    def exporters(self) -> Sequence[Target]:
        from portamento.families.parakeet.exporters import EXPORTERS

        return EXPORTERS

    def open_graph(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact | None:
        from portamento.families.parakeet.onnx.opening import open_graph

        return open_graph(checkpoint, load_options)
