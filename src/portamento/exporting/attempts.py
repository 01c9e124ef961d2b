"""The shapes that a model is exported with, from the freest to one fixed length."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from portamento.backends.export import FreeAxis
from portamento.exporting.axes import Shapes
from portamento.model import Arrays
from portamento.verification.probe import Probe


@dataclass(frozen=True)
class Attempt:
    """Inputs go by the names that the reference's runner knows them by."""

    example: Arrays
    axes: tuple[FreeAxis, ...]
    probe: Probe
    """What a candidate is verified on."""


def free_attempts(shapes: Shapes, probe: Probe) -> Iterator[Attempt]:
    if shapes.time and shapes.batch:
        yield Attempt(shapes.example, (shapes.batch, shapes.time), probe)
    if shapes.time:
        yield Attempt(shapes.example, (shapes.time,), probe)


def fixed_attempts(shapes: Shapes, probe: Probe, length: int | None) -> Iterator[Attempt]:
    """`length` is the one that the user asked for."""
    example = shapes.timing.resize(shapes.example, length) if shapes.timing and length else shapes.example
    yield Attempt(example, (), replace(probe, inputs=example, audio=[], texts=[], spans=[]))
