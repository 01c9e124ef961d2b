"""The options of an export to Core ML: the system that it is for, and the lengths that it takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from portamento.backends.export import BATCH, BadOption, FreeAxis, Stopped
from portamento.formats.coreml.program import MOST_CHOICES, OPSETS

_LENGTH = Annotated[int, Field(gt=0, lt=2**31)]
_RANGE = ("min_length", "max_length")
LENGTH_OPTIONS = (*_RANGE, "default_length", "lengths")
OPTIONS: dict[str, Any] = {
    **dict.fromkeys((*_RANGE, "default_length"), _LENGTH),
    "lengths": tuple[_LENGTH, ...],
    "deployment_target": str,
}

# Core ML takes no open range. By what an axis counts: the default length, and the longest.
_USUAL = {BATCH: (1, 64), "samples": (64_000, 960_000), "frames": (400, 6_000), "tokens": (32, 1_024)}


def ios_of(options: Mapping[str, Any], int8: bool = False) -> int:
    given = options.get("deployment_target", "18")
    offered = {str(ios): ios for ios in OPSETS.values() if ios > 15 or not int8}  # int8 came with iOS 16
    if (ios := offered.get(given.removeprefix("ios").strip().removesuffix(".0"))) is None:
        raise BadOption(
            f"--option deployment_target can't be {given}{' with int8 weights' if int8 else ''}",
            f"Choose one of: {', '.join(f'ios{name}' for name in offered)}.",
        )
    return ios


@dataclass(frozen=True)
class Bounded:
    axis: FreeAxis
    """It has a `most`."""
    default: int
    choices: tuple[int, ...] = ()
    """The only lengths, if they are listed."""


def _refuse_what_is_not_taken(axis: FreeAxis, options: Mapping[str, Any]) -> None:
    exact = [*options.get("lengths", ()), *filter(None, [options.get("default_length")])]
    for length in (*exact, *(options[key] for key in _RANGE if key in options)):
        if not axis.least <= length <= (axis.most or length) or (length in exact and length % axis.multiple):
            most = f" to {axis.most:,}" if axis.most else " or more"
            steps = f", in multiples of {axis.multiple:,}" if axis.multiple > 1 else ""
            raise BadOption(
                f"the export can't take {length:,} {axis.name}", f"Give lengths of {axis.least:,}{most}{steps}."
            )


def _listed(axis: FreeAxis, options: Mapping[str, Any], usual: int) -> Bounded:
    choices = tuple(sorted(set(options["lengths"])))
    if not options.keys().isdisjoint(_RANGE):
        raise BadOption("--option lengths lists the lengths, so there is no range to set", "Give one or the other.")
    if len(choices) > MOST_CHOICES:
        raise BadOption(f"Core ML takes at most {MOST_CHOICES} listed lengths, not {len(choices)}", "List fewer.")
    default = options.get("default_length", min(choices, key=lambda length: abs(length - usual)))
    if default not in choices:
        raise BadOption(f"default_length, {default:,}, is not one of the lengths", "Add it to them.")
    return Bounded(replace(axis, least=choices[0], most=choices[-1], multiple=math.gcd(*choices)), default, choices)


def _bounded(axis: FreeAxis, options: Mapping[str, Any]) -> Bounded:
    usual, longest = _USUAL.get(axis.name.rpartition("_")[2], _USUAL["frames"])
    _refuse_what_is_not_taken(axis, options)
    if options.get("lengths"):
        return _listed(axis, options, usual)
    least = options.get("min_length", axis.least)
    unasked = max(longest, 2 * least, options.get("default_length", 0))
    most = options.get("max_length", min(axis.most or unasked, unasked))
    if least > most:
        raise BadOption(f"min_length, {least:,}, is above max_length, {most:,}", "Exchange them.")
    within = min(max(usual, least), most)
    taken = within + -within % axis.multiple
    default = options.get("default_length", taken if taken <= most else taken - axis.multiple)
    if not least <= default <= most:
        raise BadOption(f"default_length, {default:,}, is not from {least:,} to {most:,}", "Give one in that range.")
    return Bounded(replace(axis, least=least, most=most), default)


def bounded(axes: Sequence[FreeAxis], options: Mapping[str, Any]) -> list[Bounded]:
    """The options are about the first axis along time."""
    time = next((axis for axis in axes if axis.name != BATCH), None)
    found = [_bounded(axis, options if axis is time else {}) for axis in axes]
    if len(found) > 1 and any(one.choices for one in found):
        raise Stopped("with listed lengths, Core ML leaves no other axis free")
    return found
