"""One side of a verification: something that runs, and what is known about its inputs and outputs."""

from collections.abc import Callable
from dataclasses import dataclass

from portamento.model import Arrays, Assumption, FrontEnd, Runner, Vocabulary


@dataclass(frozen=True)
class Side:
    runner: Runner
    front_end: FrontEnd | None = None
    least_samples: int = 1
    """The shortest clip that gives a frame."""
    vocabulary: Vocabulary | None = None
    labelled: bool = False
    """The main output is (batch, frames, labels)."""
    assumptions: tuple[Assumption, ...] = ()
    check_inputs: Callable[[Arrays], Arrays] = dict
    """Takes what it needs from a file of inputs, and refuses what it can't be fed."""
    examples: tuple[Arrays, ...] = ()
    """Inputs to try if the user gives none and there is no front end."""
