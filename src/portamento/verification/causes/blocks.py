"""A whole block of a stack is missing, or is in another's place."""

import re

import numpy as np

from portamento.model import Overrides
from portamento.tensors import Tensors
from portamento.verification.pairing import Pair, agree
from portamento.verification.recording import tapped
from portamento.verification.suspect import Finding, Suspect

LAYER_LEFT_OUT = "layer left out (skipped)"


def _blocks(layer: str, names: Tensors) -> tuple[str, list[str]]:
    """The numbered block that a layer is in, and all of its stack in order. Empty if it is in none."""
    found = re.match(r"(.*\.|)\d+(?=\.)", layer)
    if found is None:
        return "", []
    numbers = (re.match(rf"{re.escape(found[1])}(\d+)\.", name) for name in names)
    return found[0], [f"{found[1]}{number}" for number in sorted({int(one[1]) for one in numbers if one})]


def block_left_out(suspect: Suspect) -> Finding | None:
    """The port has fewer, so layers that were paired by their order are those of the next block."""
    reference, victim = suspect.failure.reference.values, suspect.victim
    block, stack = _blocks(victim.reference, reference)
    if suspect.entered is None or not 0 < len(_blocks(victim.port, suspect.failure.port.values)[1]) < len(stack):
        return None
    found = suspect.failure.port.values[victim.port].read()
    for later in stack[stack.index(block) + 1 :][:2]:
        layer = later + victim.reference.removeprefix(block)
        given = tapped(
            suspect.reference, suspect.inputs, {layer}, Overrides(feed={layer: suspect.entered}, until=layer)
        )
        if layer in given and agree(given[layer], found, suspect.views[-1].tolerance.noise):
            evidence = f"The port gives what the reference's {layer} does when it is fed the input of {block}."
            at = Pair(block, "", "name", False)
            return Finding(LAYER_LEFT_OUT, f"Add {block}.", evidence, at, holds=lambda other_case: True, last=True)
    return None


def blocks_exchanged(suspect: Suspect) -> Finding | None:
    weights, victim = suspect.port.weights(), suspect.victim
    block, stack = _blocks(victim.port, weights)
    sources = suspect.reference.weights_of(victim.reference)
    if not sources or not block:
        return None
    wanted = np.sort(suspect.reference.weights()[sources[0]].read(), axis=None)
    own = [name for name in weights if name.startswith(f"{block}.")]
    for other in (other for other in stack if other != block):
        twins = {name: other + name.removeprefix(block) for name in own}
        if not all(twin in weights and weights[twin].shape == weights[name].shape for name, twin in twins.items()):
            continue
        there = (weights[twins[name]] for name in suspect.port.weights_of(victim.port) if name in twins)
        if not any(np.array_equal(np.sort(tensor.read(), axis=None), wanted) for tensor in there):
            continue
        moves = {name: weights[twin].read() for a, b in twins.items() for name, twin in ((a, b), (b, a))}
        if _is_right_throughout(suspect, Overrides(weights=moves)) and suspect.mends(Overrides(weights=moves)):
            fix = f"Exchange {block} and {other}. Numbers that are sorted as text put 10 before 2."
            return Finding("swapped tensors (blocks in another order)", fix, "With the two exchanged, the error goes.")
    return None


def _is_right_throughout(suspect: Suspect, overrides: Overrides) -> bool:
    """At the block's last layer, since two single tensors may have been swapped and the rest be right."""
    block = _blocks(suspect.victim.port, suspect.port.weights())[0]
    last = [pair for pair in suspect.pairs if pair.port.startswith(f"{block}.")][-1]
    run = suspect.failure.reference
    found = tapped(suspect.port, suspect.inputs, {last.port}, overrides).get(last.port)
    if found is None or last.reference not in run.values or last.reference not in run.noise:
        return False
    return agree(run.values[last.reference].read(), found, run.noise[last.reference])
