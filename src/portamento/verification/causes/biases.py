"""A recurrent layer's two biases were wrongly made into the port's one or two."""

from collections.abc import Sequence

import numpy as np

from portamento.errors import some
from portamento.model import Overrides
from portamento.tensors import Array
from portamento.verification.causes.gates import SHARES, CellTwin, Changes, alike, biases_of, mends_with, twins_of
from portamento.verification.causes.unpaired import blamed
from portamento.verification.matching.blocks import WeightBlock, written
from portamento.verification.matching.cells import CANDIDATE, Cell, cells_of
from portamento.verification.suspect import Finding, Suspect


def _bias_blocks(twin: CellTwin, gate: int, known: Sequence[Cell]) -> list[WeightBlock]:
    """Where the port keeps a gate's biases. One that is zero can't be found by value, but the port's cell shows it."""
    hidden = next(place.block for place in twin.hidden if place.gate == gate)
    for cell in (cell for cell in known if hidden in cell.hidden):
        index = cell.hidden.index(hidden)
        return [block for block in (cell.input_bias[index], cell.hidden_bias[index]) if block]
    return [place.block for place in (*twin.first_biases, *twin.second_biases) if place.gate == gate][:2]


def _bias_fault(has: Sequence[Array], first: Array, second: Array, apart: bool) -> str:
    """`apart`: the two are not just summed. Empty if the gate is right, or wrong in some other way."""
    total = sum(has, np.zeros_like(first))
    if alike(total, first + second):
        kept = alike(has[1] if len(has) == 2 else 0 * second, second)
        return "second bias outside the GRU reset" if apart and not kept else ""
    shares = next(((a, b) for a, b in SHARES if alike(total, a * first + b * second)), None)
    if shares is None or not (first.any() and second.any()):
        return ""
    return "doubled second bias" if 2 in shares else "lost second bias (left zero)"


def second_bias(suspect: Suspect) -> Finding | None:
    twins = twins_of(suspect)
    reference, port = suspect.reference.weights(), suspect.port.weights()
    known = cells_of(suspect.port) if twins else []
    faults: dict[Cell, str] = {}
    right: Changes = []
    copied: Changes = []  # the port's biases, in the reference
    every_gate = [(twin, gate) for twin in twins for gate in range(twin.cell.gates)]
    for twin, gate in every_gate:
        cell, blocks = twin.cell, _bias_blocks(twin, gate, known)
        first, second = biases_of(cell, gate, reference)
        has = [block.read(port).astype(first.dtype) for block in blocks]
        if fault := _bias_fault(has, first, second, apart=cell.gates == 3 and gate == CANDIDATE):
            faults.setdefault(cell, fault)
            right += zip(blocks, [first, second] if len(blocks) == 2 else [first + second], strict=False)
            own = filter(None, (cell.input_bias[gate], cell.hidden_bias[gate]))
            copied += zip(own, [*has, 0 * second], strict=False)
    if not faults:
        return None
    cell, cause = next(iter(faults.items()))
    fix = f"Give each gate of {some(map(str, faults))} the sum of the reference's two biases, once."
    if cell.gates == 3:
        fix += " The candidate's hidden bias stays apart: it is added before the reset gate is applied."
    if mends_with(suspect, right):
        return Finding(cause, fix, "With both of the reference's biases, the error goes.", blamed(suspect, cell.path))
    if suspect.reproduces(Overrides(weights=written(reference, copied))):
        fix += " If the port's cell has no such bias, it needs one."
        evidence = "With the port's biases, the reference gives what the port does."
        return Finding(cause, fix, evidence, blamed(suspect, cell.path))
    return None
