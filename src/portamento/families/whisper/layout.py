"""What the family needs of each library or runtime whose files it reads."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from portamento.model import Decoder, Divergence, LoadedModel, LoadOptions, Model, Setting
from portamento.recipes.ledger import Plan
from portamento.tensors import Checkpoint, Tensors


class Layout(ABC):
    name: str
    """Which is also its value of --to."""
    library: str
    """As its users call it: `whisper.cpp`."""

    @abstractmethod
    def recognises(self, checkpoint: Checkpoint) -> bool:
        """Never raises, and is quick, since every checkpoint that is opened is shown to it."""

    def defers(self, checkpoint: Checkpoint, load_options: LoadOptions) -> bool:
        """As `Family.defers`."""
        return False

    @abstractmethod
    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        """The config as this runtime will have it, with every name and shape checked against that."""

    def unpacked(self, model: Model) -> Model:
        """With each quantised weight as one `Rounded` tensor, where the checkpoint has it in several."""
        return self.narrowed(model)

    def narrowed(self, model: Model) -> Model:
        """With each tensor in the dtype that it was rounded to, where its file has a wider one."""
        return model

    @abstractmethod
    def canonical(self, model: Model) -> Plan:
        """From `model.checkpoint`, unpacked or not, to the names of `Config.shapes`."""

    def stand_in_state(self, model: Model) -> Tensors:
        """An unpacked model's tensors, under the names of `torch_net.Whisper`.

        It shares no code with `canonical` or with the writer, or a slip in those would be in its own check too.
        """
        raise NotImplementedError

    def loaded(self, model: Model, device: str | None) -> LoadedModel:
        """The network whose layers are compared: the stand-in, unless the library's own can be tapped."""
        from portamento.families.whisper.stand_in import loaded

        return loaded(model, self, device)

    @abstractmethod
    def runtime(self, model: Model, threads: int) -> Decoder:
        """The real one, on the model's files. Raises MissingExtra if it isn't installed. 0 threads is its default."""

    @abstractmethod
    def native(self, model: Model) -> Any:
        """What `load_model` gives: the runtime's own object."""

    def computes_positions(self, model: Model) -> bool:
        """Whether its runtime will make sinusoids for the encoder, since the files hold no table."""
        return False

    def settings(self, model: Model) -> Mapping[str, Setting]:
        """Any that only this layout has, or that its runtime takes from elsewhere than the config does."""
        return {}

    def defects(self, model: Model) -> list[Divergence]:
        """What will make its runtime crash or go wrong, however right the weights are."""
        return []
