"""Find a model's recurrent cells, and where each keeps its gates, from its tensors' names and shapes.

A cell is one direction of one layer. Its gates are always listed in torch's order.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from portamento.model import Runner
from portamento.tensors import Shape, Tensors
from portamento.verification.matching.blocks import Form, WeightBlock, cut, lines_shape

GATES = {4: ("input", "forget", "cell", "output"), 3: ("reset", "update", "candidate"), 1: ("state",)}
CANDIDATE = 2
"""A GRU's gate whose two biases can't be summed, since the reset gate scales only the second."""

_LETTERS = {4: "ifgo", 3: "rzn"}
_ONNX_PLACES = {4: (0, 2, 3, 1), 3: (1, 0, 2)}  # it packs i, o, f, g and z, r, n
_PART = r"(?P<part>weight|kernel|bias)"
_SPELLINGS = [
    re.compile(rf"(?:(?P<path>.+)\.)?{ending}")
    for ending in (
        r"(?P<part>weight|bias|[wWb])_(?P<side>i|h)h(?P<tail>(?:_l\d+)?(?:_reverse)?)",  # torch, Paddle
        rf"(?:dense_(?P<side>i|h)|(?:\w+_)?(?P<short>i|x|h)2?h)\.{_PART}",  # Flax's packed cells, and hand-written ones
        r"(?P<part>W)(?P<side>x|h)",  # MLX
        r"(?P<part>b)(?P<side>h)(?P<gate>n)",
        rf"(?P<side>i|h)(?P<gate>[ifgorzn])_?\.{_PART}",  # Flax's cells with a layer for each gate
        r"(?P<part>bias|b)",
    )
]
_BACKWARD = re.compile(r"(?<![a-z])(reversed?|rev|backwards?|back|bwd?)(?![a-z])")

Key = tuple[str, bool, str]
"""`input` or `hidden`, whether it is a bias, and its gate's letter if it has only one."""


@dataclass(frozen=True)
class Cell:
    path: str
    """The layer that holds its tensors."""
    tail: str
    """Which of that layer's cells it is, as torch would spell it: `_l1_reverse`."""
    inputs: tuple[WeightBlock, ...]
    hidden: tuple[WeightBlock, ...]
    input_bias: tuple[WeightBlock | None, ...]
    hidden_bias: tuple[WeightBlock | None, ...]
    width: int
    """Of its input."""

    @property
    def gates(self) -> int:
        return len(self.hidden)

    @property
    def units(self) -> int:
        return self.hidden[0].units

    @property
    def backward(self) -> bool:
        return bool(_BACKWARD.search(self.path.lower() + self.tail))

    @property
    def names(self) -> set[str]:
        return {block.name for block in (*self.inputs, *self.hidden, *self.input_bias, *self.hidden_bias) if block}

    def __str__(self) -> str:
        details = [f"layer {number}" for number in re.findall(r"\d+", self.tail)]
        if self.tail.endswith("_reverse"):
            details.append("backward")
        path = self.path or "the model"
        return f"{path} ({', '.join(details)})" if details else path


def _by_spelling(tensors: Tensors) -> dict[tuple[str, str], dict[Key, str]]:
    found: dict[tuple[str, str], dict[Key, str]] = defaultdict(dict)
    for name in tensors:
        if spelled := next(filter(None, (spelling.fullmatch(name) for spelling in _SPELLINGS)), None):
            words = spelled.groupdict("")
            side = "hidden" if "h" in (words.get("side"), words.get("short")) else "input"
            key = side, words["part"].startswith("b"), words.get("gate", "")
            found[words["path"], words.get("tail", "")][key] = name
    return found


def _packing(names: Mapping[Key, str], shapes: Mapping[Key, Shape], projects: bool) -> tuple[int, int, Form] | None:
    """The count of gates, their units, and the way that the matrices lie."""
    hidden = [key for key in names if key[:2] == ("hidden", False) and len(shapes[key]) == 2 and all(shapes[key])]
    if not hidden:
        return None
    rows, columns = shapes[hidden[0]]
    square: Form = "columns" if names[hidden[0]].endswith("kernel") else "rows"
    if hidden[0][2]:
        return (len(hidden), rows, square) if len(hidden) in _LETTERS else None
    if projects:  # an LSTM whose state is narrower than its gates
        return (4, rows // 4, "rows") if rows % 4 == 0 else None
    gates, rest = divmod(max(rows, columns), min(rows, columns))
    if rest or gates not in GATES:
        return None
    return gates, min(rows, columns), square if gates == 1 else "rows" if rows > columns else "columns"


def _cell(path: str, tail: str, names: Mapping[Key, str], tensors: Tensors) -> Cell | None:
    shapes = {key: tensors[name].shape for key, name in names.items()}
    projects = any(f"{path}.weight_{side}{tail}".lstrip(".") in tensors for side in ("hr", "ho"))
    packing = _packing(names, shapes, projects)
    if packing is None or any(len(shape) != (1 if key[1] else 2) for key, shape in shapes.items()):
        return None
    gates, units, form = packing

    def blocks(side: str, bias: bool) -> tuple[WeightBlock | None, ...]:
        def pieces(letter: str) -> list[WeightBlock]:
            key = side, bias, letter
            return cut(names[key], shapes[key], "flat" if bias else form, units) if key in names else []

        if len(packed := pieces("")) == gates:
            return tuple(packed)
        return tuple(next(iter(pieces(letter)), None) for letter in _LETTERS.get(gates, "-"))

    inputs, hidden = (tuple(filter(None, blocks(side, False))) for side in ("input", "hidden"))
    if len(inputs) != gates or len(hidden) != gates:
        return None
    width = lines_shape(tensors[inputs[0].name].shape, form)[1]
    return Cell(path, tail, inputs, hidden, blocks("input", True), blocks("hidden", True), width)


def _is_stacked(shape: Shape) -> bool:
    """ONNX's R: (directions, gates * units, units)."""
    return len(shape) == 3 and shape[0] <= 2 and all(shape) and shape[1] in (3 * shape[2], 4 * shape[2])


def _stacked_cells(path: str, names: Sequence[str], tensors: Tensors) -> Iterator[Cell]:
    """Of a graph's layer, whose weights have no telling names but come in the order W, R, B."""
    shapes = [tensors[name].shape for name in names]
    place = layer = 0
    while (place := place + 1) < len(names):
        if not (_is_stacked(shapes[place]) and len(shapes[place - 1]) == 3):
            continue
        directions, rows, units = shapes[place]
        if shapes[place - 1][:2] != (directions, rows):
            continue
        gates = rows // units
        bias = names[place + 1] if shapes[place + 1 : place + 2] == [(directions, 2 * rows)] else None
        for direction in range(directions):
            at = _ONNX_PLACES[gates]
            inputs, hidden = (
                tuple(WeightBlock(name, "rows", direction * gates + index, units) for index in at)
                for name in names[place - 1 : place + 1]
            )
            first, second = (
                tuple(WeightBlock(bias, "flat", start * gates + index, units) if bias else None for index in at)
                for start in (2 * direction, 2 * direction + 1)
            )
            tail = f"_l{layer}_reverse" if direction else f"_l{layer}"
            yield Cell(path, tail, inputs, hidden, first, second, shapes[place - 1][2])
        place += 1
        layer += 1


def named_cells(tensors: Tensors) -> list[Cell]:
    named = (_cell(path, tail, names, tensors) for (path, tail), names in _by_spelling(tensors).items())
    return list(filter(None, named))


def widths_in(tensors: Tensors) -> set[int]:
    """The units of each cell that the tensors may have."""
    stacked = {tensor.shape[2] for tensor in tensors.values() if _is_stacked(tensor.shape)}
    return stacked | {cell.units for cell in named_cells(tensors)}


def cells_of(runner: Runner) -> list[Cell]:
    tensors = runner.weights()
    cells = named_cells(tensors)
    if any(_is_stacked(tensor.shape) for tensor in tensors.values()):
        cells += [cell for layer in runner.layers for cell in _stacked_cells(layer, runner.weights_of(layer), tensors)]
    return cells
