"""A library's own way from speech, or from text, to a network's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from portamento.model.runner import Arrays


@dataclass(frozen=True)
class Processor:
    batch: Callable[[Sequence[Any]], Arrays]
    """From clips of shape (samples,), or from texts, to one padded batch with its main input first.
    Raises CannotRun if it can make nothing of them."""
    sample_rate: int | None = None
    """In Hz. None if it reads text."""
    sentences: tuple[str, ...] = ()
    """Texts that its vocabulary can spell, if it reads text."""
    caveat: str = ""
    """How it was put together, if it isn't the one that came with the model."""
