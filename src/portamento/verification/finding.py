"""A cause that an experiment has shown."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from portamento.model import Overrides
from portamento.verification.pairing import Pair

if TYPE_CHECKING:
    from portamento.verification.suspect import Suspect


@dataclass(frozen=True)
class Finding:
    cause: str
    fix: str
    evidence: str
    at: Pair | None = None
    """The layer at fault, if it is an earlier one than the suspect."""
    holds: Callable[["Suspect"], bool] | None = None
    """The same correction, tried on another case."""
    place: Pair | None = None
    """The layer whose own code was changed to prove it."""
    general: bool = False
    """It is true, and another cause may say more."""
    last: bool = False
    """Later layers are paired wrongly because of it, so nothing can be learnt past it."""
    following: tuple["Suspect", "Finding"] | None = None
    """The next fault before the same layer, and the suspect as it is once this one is out of the way."""
    mend: Overrides | None = None
    """What makes the port right there."""
