"""A copy of the port on disk, with some of its faults mended."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from portamento.mending.edits import Edit, Remedy
from portamento.model import Arrays, Artifact, Divergence, Overrides
from portamento.verification.compare import Options
from portamento.verification.probe import Probe
from portamento.verification.verdict import Verdict


class Draft(ABC):
    folder: Path
    """It has this to itself."""
    entry: str
    """The file to open, or empty for the folder."""
    artifact: Artifact
    """Read from that folder."""
    notes: tuple[str, ...] = ()
    """What its edits have lost of the port."""
    holds_settings = False
    """The files of settings beside its weights are part of the output."""

    @abstractmethod
    def edited(self, edits: Sequence[Edit], folder: Path) -> "Draft":
        """Another draft, in a new folder. Raises Unwritable."""

    @abstractmethod
    def remedy(self, mend: Overrides, layer: str = "") -> Remedy:
        """What makes the files do what these overrides make the runner do, as far as they can. Raises Unwritable.

        With a `layer`, a weight that it shares with others is changed for it alone, if the format allows that.
        """

    def accounted(self, reference: Artifact) -> list[Remedy]:
        """For a reference of the port's own family: its values for each layer that has others."""
        return []

    def guesses(
        self, reference: Artifact, fault: Divergence, verdict: Verdict, probe: Probe, options: Options
    ) -> Iterator[Remedy]:
        """What else in this kind of file may be at fault."""
        return iter(())


def by_layer(weights: Arrays) -> list[Arrays]:
    layers: dict[str, Arrays] = {}
    for name, values in weights.items():
        layers.setdefault(name.rpartition(".")[0] or name, {})[name] = values
    return list(layers.values())
