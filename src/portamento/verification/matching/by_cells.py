"""Match the recurrent cells of a trained model with those of its untrained twin."""

from collections.abc import Mapping, Sequence

from portamento.model import Runner
from portamento.tensors import Tensors
from portamento.verification.matching.blocks import WeightBlock
from portamento.verification.matching.cells import CANDIDATE, Cell, cells_of
from portamento.verification.matching.links import Mapped
from portamento.verification.matching.repacking import links_for
from portamento.verification.matching.sequences import aligned


def _size(cell: Cell) -> tuple[int, int, int]:
    return cell.gates, cell.units, cell.width


def _in_order(runner: Runner, ran: Mapping[str, int]) -> list[Cell]:
    """As they run, but with a layer's forward cell before its backward one."""

    def place(cell: Cell) -> int:
        path = cell.path
        while path and path not in ran:
            path = path.rpartition(".")[0]
        inside = [turn for name, turn in ran.items() if name.startswith(f"{cell.path}.")]
        return min(inside, default=ran.get(path, len(ran)))

    cells = sorted(cells_of(runner), key=place)
    index = 0
    while index + 1 < len(cells):
        first, second = cells[index : index + 2]
        two_way = _size(first) == _size(second) and first.backward != second.backward
        if two_way and first.backward:
            cells[index : index + 2] = second, first
        index += 2 if two_way else 1
    return cells


def _biases(
    source: Cell, target: Cell, gate: int, a: Tensors, found: Mapped
) -> dict[WeightBlock, tuple[WeightBlock, ...]]:
    have = source.input_bias[gate], source.hidden_bias[gate]
    first, second = target.input_bias[gate], target.hidden_bias[gate]
    own: Sequence[tuple[WeightBlock, ...]] = [(block,) if block else () for block in have]
    only = first or second
    if first and second:
        return {first: own[0], second: own[1]}
    apart = source.gates == 3 and gate == CANDIDATE
    kept = own[0 if first else 1] if apart else (*own[0], *own[1])
    for block in (block for block in have if block and (not only or block not in kept) and block.read(a).any()):
        why = "the candidate's hidden bias, which is added before the reset gate" if only else "a bias"
        remark = f"{target} has no place for {why}, so that part of {block.name} is lost. Give its cell such a bias."
        if remark not in found.ambiguous:
            found.ambiguous.append(remark)
    return {only: kept} if only else {}


def match_cells(a: Runner, b: Runner, ran_in_a: Mapping[str, int], ran_in_b: Mapping[str, int]) -> Mapped:
    """`ran_in_a` and `ran_in_b` give the turn of each layer that ran."""
    found, in_a, in_b = Mapped(), a.weights(), b.weights()
    sources, targets = _in_order(a, ran_in_a), _in_order(b, ran_in_b)
    origins: dict[WeightBlock, tuple[WeightBlock, ...]] = {}
    for one, other in aligned(list(map(_size, sources)), list(map(_size, targets))):
        source, target = sources[one], targets[other]
        matrices = zip((*target.inputs, *target.hidden), (*source.inputs, *source.hidden), strict=True)
        origins |= {block: (origin,) for block, origin in matrices}
        for gate in range(source.gates):
            origins |= _biases(source, target, gate, in_a, found)
    found.links += links_for(origins, in_a, in_b)
    return found
