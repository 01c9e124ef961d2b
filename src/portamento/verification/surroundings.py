"""What surrounds the networks. Both are fed the same input and read alike, so this is compared by its settings."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from portamento.errors import some
from portamento.model import Divergence, FrontEnd, Outcome, Setting
from portamento.model.findings import NOT_RUN, PASSED, failed

_FAULTS = {
    "input": Divergence("input", "another front end", "Give the port the reference's audio settings."),
    "vocabulary": Divergence("vocabulary", "another vocabulary", "Give the port the reference's tokenizer and labels."),
    "decoding": Divergence("decoding", "other decoding settings", "Give the port the reference's decoding settings."),
}
_MOST_LINES = 6
_MOST_CHARACTERS = 80
_ABSENT = object()


@dataclass(frozen=True)
class Surroundings:
    input: Outcome
    """What is done to audio before the network: resampling, normalising, padding."""
    decoding: Outcome
    """What is done with its scores: the tokenizer and the settings of the search."""


def check_surroundings(
    reference: Mapping[str, Setting], port: Mapping[str, Setting], front_ends: tuple[FrontEnd | None, FrontEnd | None]
) -> Surroundings:
    """Each outcome is `not_run` unless both models state something of that part."""
    before = [_check_front_ends(*front_ends), _check_part("input", reference, port)]
    after = [_check_part(part, reference, port) for part in ("vocabulary", "decoding")]
    return Surroundings(_together(before), _together(after))


def _together(outcomes: list[Outcome]) -> Outcome:
    notes = tuple(note for outcome in outcomes for note in outcome.notes)
    if fault := next((outcome.fault for outcome in outcomes if outcome.fault), None):
        return failed(fault, *notes)
    passed = any(outcome.status == "passed" for outcome in outcomes)
    return Outcome("passed" if passed else "not_run", notes=notes)


def _check_front_ends(reference: FrontEnd | None, port: FrontEnd | None) -> Outcome:
    if reference is None or port is None:
        return NOT_RUN
    if reference.normalize != port.normalize:
        does, does_not = ("reference", "port") if reference.normalize else ("port", "reference")
        fix = f"Set do_normalize to {str(reference.normalize).lower()} in the port's preprocessor config."
        evidence = f"The {does} brings each clip to zero mean and unit variance, and the {does_not} doesn't."
        return failed(Divergence("input", "input normalisation", fix, (evidence,)))
    if replace(port, normalize_eps=reference.normalize_eps) != reference:
        found = tuple(
            f"{key} is {value} in the reference and {getattr(port, key)} in the port."
            for key, value in vars(reference).items()
            if getattr(port, key) != value and key != "normalize_eps"
        )
        return failed(replace(_FAULTS["input"], evidence=found))
    if reference.normalize and reference.normalize_eps != port.normalize_eps:
        note = (
            f"The two libraries normalise with different fixed epsilons ({reference.normalize_eps:g} and "
            f"{port.normalize_eps:g}), which matters only for very quiet audio. Both networks got the same input."
        )
        return Outcome("passed", notes=(note,))
    return PASSED


def _check_part(part: str, reference: Mapping[str, Setting], port: Mapping[str, Setting]) -> Outcome:
    wanted = {name: setting for name, setting in reference.items() if setting.part == part}
    found = {name: setting for name, setting in port.items() if setting.part == part}
    shared = [name for name in wanted if name in found]
    evidence, notes = [], []
    for name in shared:
        lines = list(_differences(name, _plain(wanted[name].value), _plain(found[name].value)))
        if lines and found[name].presumed:
            if not wanted[name].presumed:
                notes.append(f"{lines[0]} The port's files don't state it, so its user has to supply it.")
        elif lines:
            evidence += lines
            if wanted[name].presumed:
                evidence.append(f"The reference's files don't state {name}: that is what such a model needs.")
    for side, own, other in (("reference", reference, port), ("port", port, reference)):
        if alone := _unmatched(part, own, other):
            notes.append(f"Only the {side} has these {part} settings, so they were not compared: {some(alone, 6)}.")
    if evidence:
        if len(evidence) > _MOST_LINES:
            evidence[_MOST_LINES - 1 :] = [f"And {len(evidence) - _MOST_LINES + 1} more differences."]
        return failed(replace(_FAULTS[part], evidence=tuple(evidence)), *notes)
    compared = any(not found[name].presumed for name in shared)
    return Outcome("passed" if compared else "not_run", notes=tuple(notes))


def _unmatched(part: str, own: Mapping[str, Setting], other: Mapping[str, Setting]) -> list[str]:
    """Between two models of one family, its own terms stand in for those of a library that only one of them has."""
    of_one_family = not own.keys().isdisjoint(other)
    kin = {"", *(setting.kin for setting in other.values())}
    matched = {name for name, setting in other.items() if setting.part == part}
    return [
        name
        for name, setting in own.items()
        if setting.part == part and name not in matched and not setting.presumed
        if setting.kin in kin or not of_one_family
    ]


def _plain(value: Any) -> Any:
    """As a trace stores it, so that a tuple is its list, and a number as a key is its text."""
    return json.loads(json.dumps(value))


def _differences(name: str, reference: Any, port: Any) -> Iterator[str]:
    """A line for each entry that differs, since two whole tables side by side show nothing."""
    if isinstance(reference, dict) and isinstance(port, dict):
        for key in reference | port:
            yield from _differences(f"{name}[{key}]", reference.get(key, _ABSENT), port.get(key, _ABSENT))
    elif isinstance(reference, list) and isinstance(port, list) and _too_long(reference) and _too_long(port):
        yield from _differences(name, dict(enumerate(reference)), dict(enumerate(port)))
    elif reference != port and repr(reference) != repr(port):  # NaN is not equal to itself
        yield f"{name} is {_shown(reference)} in the reference and {_shown(port)} in the port."


def _too_long(value: Any) -> bool:
    return len(json.dumps(value, ensure_ascii=False)) > _MOST_CHARACTERS


def _shown(value: Any) -> str:
    if value is _ABSENT:
        return "absent"
    text = json.dumps(value, ensure_ascii=False)
    return f"{text[:_MOST_CHARACTERS]}..." if _too_long(value) else text
