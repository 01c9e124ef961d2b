"""The port hands back the state that it was given, or takes no notice of an input."""

import re
from functools import partial

import numpy as np

from portamento.model import Arrays, Overrides
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.verification.recording import is_output, tapped
from portamento.verification.suspect import Finding, Suspect
from portamento.verification.timing import main_input


def _beside_the_main_one(suspect: Suspect) -> dict[str, str]:
    """The inputs, each with the reference's own name for it."""
    names = suspect.reference.input_names(suspect.inputs)
    return {name: own for name, own in names.items() if name != main_input(suspect.inputs, names)}


def _is_returned(name: str, suspect: Suspect) -> bool:
    """With noise in that input, since a state at rest is as much a zero as it is unchanged."""
    given, output = suspect.inputs[name], suspect.victim.port
    noise = np.asarray(np.random.default_rng(0).standard_normal(given.shape), given.dtype)
    found = tapped(suspect.port, suspect.inputs | {name: noise}, {output}, Overrides()).get(output)
    return found is not None and found.size == noise.size and np.allclose(found.ravel(), noise.ravel(), 1e-3, 1e-3)


def stale_state(suspect: Suspect) -> Finding | None:
    for name, own in _beside_the_main_one(suspect).items() if is_output(suspect.victim.port) else ():
        given = suspect.inputs[name]
        if is_float(given.dtype) and given.size and (holds := partial(_is_returned, name))(suspect):
            evidence = f"Whatever the port is given as {own} comes back as this output."
            return Finding("stale state (returned unchanged)", "Return the new state.", evidence, holds=holds)
    return None


def _is_mask(values: Array, own: str) -> bool:
    return values.dtype == bool or "mask" in own.lower()


def _at_rest(inputs: Arrays, names: dict[str, str]) -> Arrays:
    """A mask that hides nothing has its first place's value everywhere."""
    rest = {name: inputs[name].flat[0] if _is_mask(inputs[name], own) else 0 for name, own in names.items()}
    return inputs | {name: np.full_like(inputs[name], value) for name, value in rest.items()}


def _is_ignored(names: dict[str, str], suspect: Suspect) -> bool:
    given = {name: own for name, own in names.items() if suspect.inputs[name].size}
    return suspect.reproduces(inputs=_at_rest(suspect.inputs, given))


def ignored_input(suspect: Suspect) -> Finding | None:
    others = {name: own for name, own in _beside_the_main_one(suspect).items() if suspect.inputs[name].size}
    states = {name: own for name, own in others.items() if is_float(suspect.inputs[name].dtype)}
    for names in [*({name: own} for name, own in others.items()), *([states] if len(states) > 1 else [])]:
        rest = _at_rest(suspect.inputs, names)
        if all(np.array_equal(rest[name], suspect.inputs[name]) for name in names):
            continue
        if (holds := partial(_is_ignored, names))(suspect):
            name, own = next(iter(names.items()))
            said = " and ".join(names.values())
            evidence = f"With {said} at rest, the reference gives what the port does."
            return Finding(_ignoring(suspect.inputs[name], own), f"Use {said} there.", evidence, holds=holds)
    return None


def _ignoring(values: Array, own: str) -> str:
    if _is_mask(values, own):
        return "mask ignored (padding that leaks)"
    if is_float(values.dtype):
        return "state ignored" if values.ndim > 1 else "input ignored"
    return "cache position ignored (its offset)" if re.search("offset|pos|start|step|ind", own) else "input ignored"
