"""What every model family offers to the layers above."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any, Literal

import yaml

from portamento.model import Artifact, LoadedModel, LoadOptions, Model, Setting
from portamento.recipes.ledger import Plan
from portamento.recipes.recipe import Recipe
from portamento.speech.audio import Clip
from portamento.targets.target import Companions, Target
from portamento.tensors import Checkpoint, Tensors


class Family(ABC):
    name: str
    runs = True
    """Whether we have, or can find, a network for it."""

    @abstractmethod
    def layout_of(self, checkpoint: Checkpoint) -> str | None:
        """The library whose names these are, or None if this isn't the family. Never raises on a damaged model."""

    def defers(self, checkpoint: Checkpoint, load_options: LoadOptions) -> bool:
        """Whether the class that its config names should run it, wherever such a class will do."""
        return False

    def is_beyond(self, checkpoint: Checkpoint, load_options: LoadOptions) -> bool:
        """Whether it has parts that the family lacks, so that only the class which its config names can run it."""
        return False

    @abstractmethod
    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        """Settle the config, and check every name and shape against it."""

    @abstractmethod
    def canonical(self, model: Model) -> Plan:
        """The model's tensors under the family's one naming."""

    def name_for(self, checkpoint: Checkpoint) -> str:
        """What to call the model. A family may know another's by sight, only to refuse it by name."""
        return self.name

    def comparable(self, model: Model) -> Tensors:
        """The tensors that two ports of one model must have in common."""
        return self.canonical(model).tensors

    @abstractmethod
    def load(self, model: Model) -> Any:
        """A runnable model of the layout's own framework."""

    @abstractmethod
    def loaded(self, model: Model, device: str | None = None) -> LoadedModel:
        """The model, loaded in float32 from its own tensors, ready to be run and tapped."""

    def computes_as_stored(self, model: Model) -> bool:
        """Whether those who have it in float16 compute in float16 too."""
        return True

    def runs_from_tensors(self, checkpoint: Checkpoint) -> bool:
        """False if its runtime reads the files by itself, and so would never see a changed tensor."""
        return True

    def tied(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> list[list[str]] | None:
        """Each group of names, stored or not, that is one weight under this config.json. None if that isn't known.

        The token embedding comes first in its group.
        """
        return []

    def artifact(self, model: Model) -> Artifact:
        from portamento.families.checkpoint_artifact import CheckpointArtifact

        return CheckpointArtifact(self, model)

    def settings(self, model: Model) -> Mapping[str, Setting]:
        """What surrounds the network, and changes what a user gets."""
        return {}

    def settings_files(self, source: Model, port: Model) -> dict[str, dict[str, Any]]:
        """What the JSON files beside a port in another layout would hold, by name. No assumption goes into them."""
        return {}

    def open_graph(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact | None:
        """An ONNX file as a model of this family, if it is one."""
        return None

    @abstractmethod
    def exporters(self) -> Sequence[Target]:
        """How it is written for each library and runtime."""

    def exported_as(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Literal["class", "network"] | None:
        """What torch's exporter is given where the family has no builder: the class that the config names, or
        the network that `load` gives. None if one graph can't stand for the model."""
        return None

    def beside_a_graph(self, model: Model) -> Companions:
        """The files that go along with its exported network."""
        return Companions({}, {})

    def around_a_graph(self, export: Artifact) -> Artifact:
        """Such an export, as a model of the family."""
        return export

    def infer_config(self, model: Model, clip: Clip) -> Model:
        """Test the model's assumptions on speech whose text is known, where that can tell anything."""
        return model


def builtin_recipe(path: Path, names: Mapping[str, str]) -> Recipe:
    """A family's own recipe. `names` fills its `${...}` marks, such as a prefix that varies."""
    return Recipe.model_validate(yaml.safe_load(Template(path.read_text("utf-8")).substitute(names)))
