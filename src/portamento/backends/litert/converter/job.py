"""What the two processes tell each other, each as a line of JSON."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ConverterJob:
    program: str
    """The file of an exported program."""
    output: str
    optimise: bool
    """Whether litert-torch may choose layouts, and make fused operators."""


@dataclass(frozen=True)
class Reply:
    trouble: Literal["", "model", "extra", "memory", "disk"] = ""
    problem: str = ""
    layer: str = ""
    file: str = ""
    line: int | None = None
