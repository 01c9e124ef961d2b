"""One set of inputs that both models are run on."""

from dataclasses import dataclass
from typing import Literal, get_args

from portamento.model.runner import Arrays

Variation = Literal["length", "batch", "level", "state", "repeat"]
VARIATIONS: tuple[Variation, ...] = get_args(Variation)


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Arrays
    items: tuple[str, ...] = ()
    """For a padded batch: the case that holds each of its items alone."""
    variation: Variation | None = None
    """What we varied to make it, so a model may rightly not take it. None for what the user gave."""
    text: str | None = None
    """What is said in it, if that is known."""
    earlier: tuple[Arrays, ...] = ()
    """Calls that the model gets just before this one."""
    extreme: bool = False
    """Unlike ordinary use, so it is there to find faults, and no cost is measured on it."""
    reference_only: bool = False
    """It is there to show which frames of a padded batch are real."""
    length: int = 0
    """Of its main input along time, in samples, frames or tokens. 0 if no axis is known to be time."""
    outputs_only: bool = False
    """Its layers are too large to keep, so they are looked at only if an output is wrong."""
    excerpt_of: str = ""
    """The case that it is a part of, and whose layers it stands in for."""
    window_of: str = ""
    """The recording that it is one window of."""

    @property
    def derived(self) -> bool:
        return self.variation is not None

    @property
    def excerpt(self) -> bool:
        return bool(self.excerpt_of)
