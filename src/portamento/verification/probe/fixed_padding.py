"""A graph of fixed shapes takes no padded batch of ours, yet every short input reaches it padded."""

from collections.abc import Mapping
from dataclasses import replace

from portamento.model import Arrays, Case, Runner
from portamento.verification.probe.trying import accepts
from portamento.verification.timing import Timing, is_mask, item_of, shorter, timings

PADDED_IN_PLACE = "padding in the given shape"


def marked_timing(inputs: Arrays, main: str, names: Mapping[str, str]) -> Timing | None:
    """For a reference that takes one length only, so that a name has to vouch for the mask or the lengths."""
    marked = ((timing, timing.marker) for timing in timings(inputs, main) if timing.marker)
    return next((timing for timing, marker in marked if is_mask(names.get(marker, marker), inputs[marker])), None)


def padded_in_place(inputs: Arrays, timing: Timing, reference: Runner) -> list[Case]:
    """The inputs with the end of their last item made padding, after each item alone if the reference takes that."""
    lengths = timing.lengths(inputs)
    if min(lengths) < timing.length:
        return []
    lengths[-1] = shorter(timing.length)
    padded = Case(PADDED_IN_PLACE, timing.with_padding(inputs, lengths[-1]), variation="batch")
    if not accepts(reference, padded.inputs):
        return []
    items = [
        Case(
            f"item {index} without its padding",
            timing.resize(item_of(inputs, index, len(lengths)), length),
            variation="batch",
            reference_only=True,
            length=length,
        )
        for index, length in enumerate(lengths)
    ]
    if not all(accepts(reference, item.inputs) for item in items):
        return [replace(padded, extreme=True)]
    return [*items, replace(padded, items=tuple(item.name for item in items))]
