"""An LSTM or a GRU has the right values, in other gates or directions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice, permutations, product

import numpy as np

from portamento.errors import some
from portamento.verification.causes.gates import CellTwin, Changes, GatePlace, mends_with, suspected_cells, twins_of
from portamento.verification.causes.unpaired import blamed
from portamento.verification.matching.cells import GATES
from portamento.verification.suspect import Finding, Suspect

_USUAL_ORDERS = ((0, 1, 2, 3), (0, 3, 1, 2), (0, 1, 3, 2), (0, 1, 2), (1, 0, 2))  # torch's, ONNX's and Core ML's
_MOST_SUBSETS = 15


def _order(places: Sequence[GatePlace]) -> tuple[int, ...]:
    return tuple(place.gate for place in places)


def _misplaced(groups: Sequence[list[GatePlace]], order: tuple[int, ...]) -> list[list[GatePlace]]:
    """The groups that have each gate once, in another order."""
    whole = (group for group in groups if sorted(_order(group)) == sorted(order))
    return [group for group in whole if _order(group) != order]


def _in_order(group: Sequence[GatePlace], order: tuple[int, ...]) -> Changes:
    values = {place.gate: place.values for place in group}
    return [(place.block, values[gate]) for place, gate in zip(group, order, strict=True)]


def gate_order(suspect: Suspect) -> Finding | None:
    """The port reads all its cells in one order, whichever of them were packed wrongly. So each order is one trial."""
    twins = twins_of(suspect)
    for gates in sorted({twin.cell.gates for twin in twins}):
        for order in sorted(permutations(range(gates)), key=lambda order: order not in _USUAL_ORDERS):
            wrong = [(twin.cell, group) for twin in twins for group in _misplaced(twin.groups, order)]
            if not mends_with(suspect, [change for _, group in wrong for change in _in_order(group, order)]):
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


def _two_way(twins: Sequence[CellTwin]) -> Iterator[tuple[CellTwin, CellTwin]]:
    """Each backward cell, with the nearest forward one of its size."""
    free = [place for place, twin in enumerate(twins) if not twin.cell.backward]
    for place, twin in enumerate(twins):
        like = [other for other in free if _sizes(twins[other]) == _sizes(twin)]
        if twin.cell.backward and like:
            free.remove(like[0])
            yield twins[like[0]], twins[place]


def _sizes(twin: CellTwin) -> tuple[int, ...]:
    return twin.cell.width, twin.cell.units, *map(len, twin.groups)


def _exchanged(forward: CellTwin, backward: CellTwin) -> Iterator[list[GatePlace]]:
    """Each group of places, with the other direction's values in it."""
    for one, other in zip(forward.groups, backward.groups, strict=True):
        for places, values in ((one, other), (other, one)):
            yield [replace(value, block=place.block) for place, value in zip(places, values, strict=True)]


def _choices(twins: Sequence[CellTwin]) -> Iterator[tuple[tuple[CellTwin, CellTwin], ...]]:
    """The two-way layers that may have been swapped: all of them, and then the fewest first."""
    layers = list(_two_way(twins))
    counts = dict.fromkeys((len(layers), *range(1, len(layers)))) if layers else ()
    return islice((subset for count in counts for subset in combinations(layers, count)), _MOST_SUBSETS)


def gates_and_directions(suspect: Suspect) -> Finding | None:
    """Both faults in one layer, where mending either alone shows nothing."""
    twins = twins_of(suspect)
    for chosen, order in product(_choices(twins), _USUAL_ORDERS):
        swapped = [twin for pair in chosen for twin in pair]
        groups = [group for pair in chosen for group in _exchanged(*pair)]
        changes = [(place.block, place.values) for group in groups for place in group]
        groups += [group for twin in twins if not any(twin is one for one in swapped) for group in twin.groups]
        wrong = _misplaced(groups, order)
        if wrong and mends_with(suspect, changes + [change for group in wrong for change in _in_order(group, order)]):
            cells = some(str(forward.cell) for forward, _ in chosen)
            names = some(dict.fromkeys(place.block.name for group in wrong for place in group))
            reads = ", ".join(GATES[len(order)][gate] for gate in order)
            return Finding(
                "directions swapped, and gate order",
                f"Exchange the two directions of {cells}. Then put the gates of {names} in the order {reads}.",
                "With both changes, the error goes.",
                blamed(suspect, swapped[0].cell.path),
            )
    return None


def directions(suspect: Suspect) -> Finding | None:
    for chosen in _choices(twins_of(suspect)):
        places = [place for pair in chosen for group in _exchanged(*pair) for place in group]
        if mends_with(suspect, [(place.block, place.values) for place in places]):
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
