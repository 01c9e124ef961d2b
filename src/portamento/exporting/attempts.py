"""The shapes that a model is exported with, from the freest to one fixed length."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from portamento.backends.export import FreeAxis
from portamento.errors import PortamentoError
from portamento.exporting.axes import FreeLength, Shapes
from portamento.exporting.branches.found import Branches
from portamento.model import Arrays, Case
from portamento.targets.runtimes import FIXED_LENGTH
from portamento.verification.probe import Probe
from portamento.verification.probe.trying import accepts

_EXAMPLE_BATCH = 2  # exporters take an axis of 1 for a constant
_DEFAULT_SECONDS = 5
_DEFAULT_FRAMES = 500


@dataclass(frozen=True)
class Attempt:
    """Inputs go by the names that the reference's runner knows them by."""

    example: Arrays
    axes: tuple[FreeAxis, ...]
    probe: Probe
    """What a candidate is verified on."""
    branches: Branches = field(default_factory=Branches)


def free_attempts(shapes: Shapes, probe: Probe) -> Iterator[Attempt]:
    """A model of one length may still have a free batch."""
    choices = [shapes.lengths]
    if shapes.along and shapes.others:
        choices.append((shapes.along,))
    for free in choices:
        if shapes.batch:
            yield _free(shapes, free, shapes.batch, probe)
        if free:
            yield _free(shapes, free, None, probe)


def _free(shapes: Shapes, free: Sequence[FreeLength], batch: FreeAxis | None, probe: Probe) -> Attempt:
    example = shapes.with_padding(shapes.unpadded(free, _EXAMPLE_BATCH if batch else None), free)
    axes = tuple(length.axis for length in free)
    return Attempt(example, (batch, *axes) if batch else axes, probe)


def fixed_attempts(shapes: Shapes, probe: Probe, length: int | None) -> Iterator[Attempt]:
    """`length` is the one that the user asked for."""
    given, along = shapes.given[0].inputs, shapes.along
    if along is None:
        if length and length not in given[shapes.main].shape:
            raise PortamentoError(
                f"--option {FIXED_LENGTH}={length} can't be met: the model takes only {given[shapes.main].shape}",
                "Leave it out.",
            )
        yield Attempt(shapes.with_padding(given, shapes.others), (), probe)
        return
    length = length or _default_length(along, probe)
    cases = [_of_length(case, along, length) for case in shapes.given]
    if not accepts(shapes.reference, cases[0].inputs):
        raise PortamentoError(
            f"the model doesn't take {length:,} {along.unit}",
            f"Give a length that it takes, such as --option {FIXED_LENGTH}={along.lengths.up(length + 1)}",
        )
    yield Attempt(shapes.with_padding(cases[0].inputs, shapes.lengths), (), _on_only(probe, cases))


def within_bounds(shapes: Shapes, probe: Probe, options: Mapping[str, Any]) -> Probe:
    """A file can be verified only on the lengths that the user's options leave it."""
    if (along := shapes.along) is None:
        return probe
    given = along.timing.length
    if listed := sorted(options.get("lengths", ())):
        lengths = [listed[len(listed) // 2], listed[0], listed[-1]]
    elif given < options.get("min_length", 0):
        lengths = [along.lengths.up(options["min_length"])]
    elif given > options.get("max_length", given):
        lengths = [along.lengths.up(options["max_length"] - along.lengths.step + 1)]
    else:
        return probe
    cases = [_of_length(case, along, length) for length in dict.fromkeys(lengths) for case in shapes.given]
    return _on_only(probe, cases)


def _on_only(probe: Probe, cases: list[Case]) -> Probe:
    """With these in place of the user's inputs or recordings."""
    return replace(probe, inputs=cases[0].inputs, traced=None, audio=[], texts=[], spans=[], further=cases[1:])


def _of_length(case: Case, along: FreeLength, length: int) -> Case:
    if along.of(case.inputs) == length:
        return case
    return Case(f"{case.name}, as {length:,} {along.unit}", along.resized(case.inputs, length), length=length)


def _default_length(along: FreeLength, probe: Probe) -> int:
    """That of the user's inputs. A recording's own length is an accident, so a round one stands for it."""
    given = along.timing.length
    if probe.inputs is not None or probe.traced or probe.samples:
        return given
    if along.unit == "samples":
        return along.lengths.up(_DEFAULT_SECONDS * probe.rate)
    leading = 10 ** (len(str(given)) - 1)
    return along.lengths.up(min(given // leading * leading, _DEFAULT_FRAMES))
