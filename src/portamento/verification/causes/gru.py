"""A GRU follows another of its published formulas."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product

import numpy as np

from portamento.model import Overrides
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT64, is_float
from portamento.tensors.size import numeric
from portamento.verification.causes.gates import biases_of, distance, suspected_cells
from portamento.verification.causes.unpaired import blamed, mends
from portamento.verification.layout import Rearrangement, layouts
from portamento.verification.matching.cells import Cell
from portamento.verification.suspect import Finding, Suspect

_SAME = 1e-4  # of the output: our formula is the reference's
_RECENT = 8
_MOST_TRIALS = 32


@dataclass(frozen=True)
class Formula:
    resets_first: bool = False
    """The reset gate scales the state, as in the GRU's paper. Otherwise it scales the state's projection."""
    update_keeps: bool = True
    """The update gate is the old state's share. Otherwise it is the candidate's."""


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def _sweep(cell: Cell, tensors: Tensors, x: Array, state: Array, formula: Formula) -> Array:
    """From (time, batch, inputs) and a state of (batch, units) to (time, batch, units)."""
    first, second = zip(*(biases_of(cell, gate, tensors) for gate in range(3)), strict=True)
    given = [x @ block.read(tensors).astype(FLOAT64).T + bias for block, bias in zip(cell.inputs, first, strict=True)]
    hidden = [block.read(tensors).astype(FLOAT64).T for block in cell.hidden]
    states = []
    for to_reset, to_update, to_candidate in zip(*given, strict=True):
        reset = _sigmoid(to_reset + state @ hidden[0] + second[0])
        update = _sigmoid(to_update + state @ hidden[1] + second[1])
        if formula.resets_first:
            candidate = np.tanh(to_candidate + (reset * state) @ hidden[2] + second[2])
        else:
            candidate = np.tanh(to_candidate + reset * (state @ hidden[2] + second[2]))
        kept = update if formula.update_keeps else 1 - update
        state = kept * state + (1 - kept) * candidate
        states.append(state)
    return np.stack(states)


@dataclass(frozen=True)
class CellsCall:
    """What a stack of cells was given."""

    cells: Sequence[Cell]
    tensors: Tensors
    x: Array
    """(time, batch, inputs)"""
    states: Array
    """(cells, batch, units)"""

    def output(self, usual: Formula, odd: Mapping[Cell, Formula]) -> Array:
        x, states = self.x, dict(zip(self.cells, self.states, strict=True))
        for _, layer in groupby(self.cells, lambda cell: cell.tail.removesuffix("_reverse")):
            ways = []
            for cell in layer:
                way = -1 if cell.tail.endswith("_reverse") else 1
                ways.append(_sweep(cell, self.tensors, x[::way], states[cell], odd.get(cell, usual))[::way])
            x = np.concatenate(ways, axis=-1)
        return x


def _calls(suspect: Suspect, cells: Sequence[Cell], name: str) -> Iterator[CellsCall]:
    """A layer's arguments are not recorded, so they are sought among the values that came before it."""
    values, tensors = suspect.failure.reference.values, suspect.reference.weights()
    names = list(values)
    seen = [numeric(values[other].read()) for other in names[: names.index(name)][::-1][:_RECENT]]
    seen += [numeric(given) for given in suspect.inputs.values() if is_float(given.dtype)]
    if suspect.entered is not None:
        seen.insert(0, suspect.entered)
    width, units = cells[0].width, cells[0].units
    batch_times_steps = values[name].size // (units * (2 if cells[-1].tail.endswith("_reverse") else 1))
    for given in (one for one in seen if one.ndim in (2, 3) and one.size == batch_times_steps * width):
        for layout in (np.atleast_3d(given).transpose(order) for order in ((1, 0, 2), (0, 1, 2), (2, 0, 1), (0, 2, 1))):
            shape = (len(cells), layout.shape[1], units)
            starts = [np.zeros(shape), *(one.reshape(shape) for one in seen if one.size == np.prod(shape))]
            if layout.shape[2] == width:
                yield from (CellsCall(cells, tensors, layout.astype(FLOAT64), states) for states in starts)


def _understood(suspect: Suspect, cells: Sequence[Cell], name: str) -> tuple[CellsCall, Formula, Rearrangement] | None:
    """The arguments and the formula that give the reference's own output."""
    wanted = numeric(suspect.failure.reference.values[name].read())
    trials = product(_calls(suspect, cells, name), (Formula(), Formula(resets_first=True)))
    for _, (call, formula) in zip(range(_MOST_TRIALS), trials, strict=False):
        found = call.output(formula, {})
        for layout in layouts(found.shape, wanted.shape):
            if distance(layout.apply(found), wanted) < _SAME:
                return call, formula, layout
    return None


def _gives_the_ports(suspect: Suspect, name: str, output: Array) -> bool:
    if name == suspect.victim.reference:
        return suspect.views[-1].agree(output, suspect.views[-1].port)
    return suspect.reproduces(Overrides(substitute={name: lambda own: output.astype(own.dtype)}), loose=True)


def _reset(suspect: Suspect, path: str, should_be_first: bool, evidence: str) -> Finding:
    formula = "W(r * h) + b" if should_be_first else "r * (W h + b)"
    fix = f"Give the candidate {formula}. In ONNX, that is linear_before_reset={int(not should_be_first)}."
    cause = f"GRU reset {'after' if should_be_first else 'before'} the hidden projection"
    return Finding(cause, fix, evidence, blamed(suspect, path))


def _finding(suspect: Suspect, path: str, right: Formula, used: Formula) -> Finding:
    if used.resets_first == right.resets_first:
        evidence = "With the update gate's two shares exchanged, the reference's GRU gives what the port does."
        fix = "Make the new state z * h + (1 - z) * n."
        return Finding("GRU update gate inverted", fix, evidence, blamed(suspect, path))
    evidence = "With its reset gate on the other side of the projection, the reference's GRU gives what the port does."
    return _reset(suspect, path, right.resets_first, evidence)


def _by_setting(suspect: Suspect, path: str) -> Finding | None:
    """A graph's GRU says where it resets."""
    layer = suspect.victim.port
    for value in (1, 0) if layer in suspect.port.layers else ():
        if mends(suspect, Overrides(settings={layer: {"linear_before_reset": value}})):
            return _reset(suspect, path, not value, f"With linear_before_reset={value}, the error goes.")
    return None


def gru_formula(suspect: Suspect) -> Finding | None:
    values, victim = suspect.failure.reference.values, suspect.victim.reference
    grus = [cell for cell in suspected_cells(suspect) if cell.gates == 3]
    if grus and (finding := _by_setting(suspect, grus[-1].path)):
        return finding
    for path, group in groupby(grus, lambda cell: cell.path):
        cells = list(group)
        # A cell's layer may be called for each step, or be inside one that gives the whole sequence.
        for name in (name for name in dict.fromkeys((victim, path)) if name in values):
            if (understood := _understood(suspect, cells, name)) is None:
                continue
            call, right, layout = understood
            layers = [list(layer) for _, layer in groupby(cells, lambda cell: cell.tail.removesuffix("_reverse"))]
            others = replace(right, resets_first=not right.resets_first), replace(right, update_keeps=False)
            for used, odd in product(others, [cells, *layers] if len(layers) > 1 else layers):
                if _gives_the_ports(suspect, name, layout.apply(call.output(right, dict.fromkeys(odd, used)))):
                    return _finding(suspect, path, right, used)
    return None
