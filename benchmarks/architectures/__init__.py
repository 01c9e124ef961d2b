"""Audio architectures of every common kind, tiny and random, for trying exporters on."""

from benchmarks.architectures.architecture import Architecture
from benchmarks.architectures.handwritten import HANDWRITTEN
from benchmarks.architectures.library import LIBRARY

ARCHITECTURES: dict[str, Architecture] = LIBRARY | HANDWRITTEN

__all__ = ["ARCHITECTURES", "Architecture"]
