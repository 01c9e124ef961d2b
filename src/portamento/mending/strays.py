"""Weights that differ from the reference's, wherever they are. A bare parameter's fault shows in another layer."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from portamento.mending.values import differing
from portamento.mending.weights import likeliest_layouts
from portamento.model import Arrays, Runner
from portamento.tensors import Array, Held, Tensors
from portamento.tensors.dtypes import FLOAT32, DType
from portamento.verification.matching.blocks import WeightBlock, written
from portamento.verification.matching.cells import CANDIDATE, Cell, cells_of
from portamento.verification.matching.names import resemblance
from portamento.verification.weights.by_value import floats

_SAME_SUM = 1e-6


def namesakes(reference: Runner, port: Runner) -> Arrays:
    """In another framework, a square matrix of the same name may rightly be transposed."""
    wanted, held = floats(reference.weights()), floats(port.weights())
    same_shape = {
        name: tensor for name, tensor in held.items() if name in wanted and wanted[name].shape == tensor.shape
    }
    if reference.framework != port.framework:
        same_shape = {
            name: tensor for name, tensor in same_shape.items() if len(set(tensor.shape)) == len(tensor.shape)
        }
    return differing(same_shape, wanted)


def _fingerprint(values: Array, dtype: DType) -> tuple[int, int]:
    """The same in any layout."""
    with np.errstate(over="ignore"):
        return values.size, int(values.astype(dtype).astype(FLOAT32).view(np.uint32).sum(dtype=np.uint64))


def twinless(reference: Runner, port: Runner) -> Iterator[Arrays]:
    """For each of the port's weights whose values the reference lacks: one of its size that the port lacks."""
    wanted, held = floats(reference.weights()), floats(port.weights())
    present = {name: _fingerprint(tensor.read(), tensor.dtype) for name, tensor in held.items()}
    dtypes = {tensor.dtype for tensor in held.values()}
    expected = {name: {_fingerprint(tensor.read(), dtype) for dtype in dtypes} for name, tensor in wanted.items()}
    known = set().union(*expected.values())
    lost = [name for name in wanted if expected[name].isdisjoint(present.values())]
    for name in (name for name in held if present[name] not in known):
        fitting = [source for source in lost if wanted[source].size == held[name].size]
        if source := max(fitting, key=lambda source: resemblance(source, name), default=None):
            layouts = likeliest_layouts(held[name].read(), [wanted[source].read()])
            yield from ({name: values} for values in layouts[:2])


def recurrent_cells(reference: Runner, port: Runner) -> Iterator[Arrays]:
    """Frameworks pack a cell's gates and directions in their own ways, so they are copied gate by gate."""
    wanted, held = reference.weights(), port.weights()
    sources: dict[tuple[int | bool, ...], list[Cell]] = defaultdict(list)
    for cell in cells_of(reference):
        sources[_sizes(cell)].append(cell)
    changes: dict[str, list[tuple[WeightBlock, Array]]] = defaultdict(list)
    seen: set[tuple[WeightBlock, ...]] = set()
    for cell in cells_of(port):
        alike = sources[_sizes(cell)]
        if alike and cell.hidden not in seen:  # a graph lists a cell again for each layer around it
            seen.add(cell.hidden)
            source = next((one for one in alike if (one.path, one.tail) == (cell.path, cell.tail)), alike[0])
            alike.remove(source)
            changes[cell.path] += _copied(source, cell, wanted, held)
    for blocks in changes.values():
        new = written(held, blocks)
        if wrong := differing({name: held[name] for name in new}, {name: Held(one) for name, one in new.items()}):
            yield wrong


def _sizes(cell: Cell) -> tuple[int | bool, ...]:
    return cell.gates, cell.units, cell.width, cell.backward


def _copied(source: Cell, cell: Cell, wanted: Tensors, held: Tensors) -> Iterator[tuple[WeightBlock, Array]]:
    for source_place, port_place in zip((*source.inputs, *source.hidden), (*cell.inputs, *cell.hidden), strict=True):
        if (values := source_place.read(wanted)).shape == port_place.read(held).shape:
            yield port_place, values
    for gate in range(cell.gates):
        first, second = _biases(source, gate, wanted)
        own_first, own_second = _biases(cell, gate, held)
        only_summed = not (cell.gates == 3 and gate == CANDIDATE)
        if only_summed and np.allclose(first + second, own_first + own_second, 0, _SAME_SUM):
            continue
        blocks = [block for block in (cell.input_bias[gate], cell.hidden_bias[gate]) if block]
        yield from zip(blocks, [first, second] if len(blocks) == 2 else [first + second], strict=False)


def _biases(cell: Cell, gate: int, tensors: Tensors) -> list[Array]:
    blocks = cell.input_bias[gate], cell.hidden_bias[gate]
    return [block.read(tensors).astype(FLOAT32) if block else np.zeros(cell.units, FLOAT32) for block in blocks]
