"""An LSTM or a GRU has the right values, in other gates or directions, or with its two biases wrongly combined."""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice, permutations

import numpy as np

from portamento.errors import some
from portamento.model import Overrides
from portamento.tensors import Array
from portamento.verification.causes.gates import SHARES, Place, Twin, alike, biases_of, suspected_cells, twins_of
from portamento.verification.causes.unpaired import blamed, mends
from portamento.verification.matching.blocks import Block, written
from portamento.verification.matching.cells import CANDIDATE, GATES, Cell, cells_of
from portamento.verification.suspect import Finding, Suspect

Changes = list[tuple[Block, Array]]

_USUAL_ORDERS = ((0, 1, 2, 3), (0, 3, 1, 2), (0, 1, 3, 2), (0, 1, 2), (1, 0, 2))  # torch's, ONNX's and Core ML's
_MOST_SUBSETS = 15


def _mends(suspect: Suspect, changes: Changes) -> bool:
    weights = written(suspect.port.weights(), changes)
    return bool(weights) and mends(suspect, Overrides(weights=weights))


def _order(places: Sequence[Place]) -> tuple[int, ...]:
    return tuple(place.gate for place in places)


def _misplaced(twin: Twin, order: tuple[int, ...]) -> list[list[Place]]:
    """Its groups that have each gate once, in another order."""
    whole = (group for group in twin.groups if sorted(_order(group)) == sorted(order))
    return [group for group in whole if _order(group) != order]


def _in_order(group: Sequence[Place], order: tuple[int, ...]) -> Changes:
    values = {place.gate: place.values for place in group}
    return [(place.block, values[gate]) for place, gate in zip(group, order, strict=True)]


def gate_order(suspect: Suspect) -> Finding | None:
    """The port reads all its cells in one order, whichever of them were packed wrongly. So each order is one trial."""
    twins = twins_of(suspect)
    for gates in sorted({twin.cell.gates for twin in twins}):
        for order in sorted(permutations(range(gates)), key=lambda order: order not in _USUAL_ORDERS):
            wrong = [(twin.cell, group) for twin in twins for group in _misplaced(twin, order)]
            if not _mends(suspect, [change for _, group in wrong for change in _in_order(group, order)]):
                continue
            cell, group = wrong[0]
            has, reads = (", ".join(GATES[gates][gate] for gate in one) for one in (_order(group), order))
            names = some(dict.fromkeys(place.block.name for _, group in wrong for place in group))
            cells = some(dict.fromkeys(str(cell) for cell, _ in wrong))
            return Finding(
                "gate order",
                f"Put the gates of {names} in the order {reads}.",
                f"The port has them as {has}. With the gates of {cells} reordered, the error goes.",
                blamed(suspect, cell.path),
            )
    return None


def _two_way(twins: Sequence[Twin]) -> Iterator[tuple[Twin, Twin]]:
    """Each backward cell, with the nearest forward one of its size."""
    free = [place for place, twin in enumerate(twins) if not twin.cell.backward]
    for place, twin in enumerate(twins):
        like = [other for other in free if _sizes(twins[other]) == _sizes(twin)]
        if twin.cell.backward and like:
            free.remove(like[0])
            yield twins[like[0]], twins[place]


def _sizes(twin: Twin) -> tuple[int, ...]:
    return twin.cell.width, twin.cell.units, *map(len, twin.groups)


def _exchanged(forward: Twin, backward: Twin) -> Iterator[tuple[Block, Array]]:
    for one, other in zip(forward.groups, backward.groups, strict=True):
        for a, b in zip(one, other, strict=True):
            yield from ((a.block, b.values), (b.block, a.values))


def directions(suspect: Suspect) -> Finding | None:
    layers = list(_two_way(twins_of(suspect)))
    counts = dict.fromkeys((len(layers), *range(1, len(layers)))) if layers else ()
    for chosen in islice((subset for count in counts for subset in combinations(layers, count)), _MOST_SUBSETS):
        if _mends(suspect, [change for pair in chosen for change in _exchanged(*pair)]):
            cells = some(str(forward.cell) for forward, _ in chosen)
            return Finding(
                "directions swapped",
                f"Exchange the forward and the backward weights of {cells} when loading them.",
                "With each direction's weights in the other's place, the error goes.",
                blamed(suspect, chosen[0][0].cell.path),
            )
    return _joined_wrongly(suspect)


def _joined_wrongly(suspect: Suspect) -> Finding | None:
    """The port's own code runs the two directions, and puts their outputs together."""
    view = suspect.views[-1]
    widths = {2 * cell.units for cell in suspected_cells(suspect) if cell.backward}
    if view.reference.ndim < 2 or view.reference.shape[-1] not in widths:
        return None
    forward, backward = np.split(view.reference, 2, axis=-1)
    if view.agree(np.concatenate([backward, forward], -1), view.port):
        evidence = "The port's output is the reference's, with its two halves exchanged."
        return Finding("directions swapped", "Join the outputs with the forward direction first.", evidence)
    for time in range(view.reference.ndim - 1):
        if view.agree(np.concatenate([forward, np.flip(backward, time)], -1), view.port):
            evidence = f"The second half of the port's output is the reference's, reversed along axis {time}."
            fix = "Reverse the backward direction's output in time before joining it."
            return Finding("backward direction left reversed", fix, evidence)
    return None


def _bias_blocks(twin: Twin, gate: int, known: Sequence[Cell]) -> list[Block]:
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
    return "doubled second bias" if 2 in shares else "lost second bias"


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
    if _mends(suspect, right):
        return Finding(cause, fix, "With both of the reference's biases, the error goes.", blamed(suspect, cell.path))
    if suspect.reproduces(Overrides(weights=written(reference, copied))):
        fix += " If the port's cell has no such bias, it needs one."
        evidence = "With the port's biases, the reference gives what the port does."
        return Finding(cause, fix, evidence, blamed(suspect, cell.path))
    return None
