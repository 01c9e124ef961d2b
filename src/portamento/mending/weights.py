"""The reference's own weights for a faulty layer, laid out as the port has them."""

from collections.abc import Iterator
from itertools import islice, product

import numpy as np

from portamento.model import Arrays, Divergence, Runner
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT32, is_float
from portamento.verification.layout import layouts
from portamento.verification.matching.names import part_of
from portamento.verification.streams import without_chunk

_MOST_GUESSES = 4
_ALIKE = 1e-2  # wider than any half-precision rounding
_PARTLY = 0.02  # the share of its values that makes a table a damaged copy of another


def _share_alike(a: Array, b: Array) -> float:
    return float(np.isclose(a.astype(FLOAT32), b.astype(FLOAT32), _ALIKE / 2, 0).mean())


def _own(runner: Runner, weights: Tensors, layer: str) -> list[str]:
    """A fault that is found by value names a weight's parent, which need not be a layer that ran, or the weight."""
    layer = without_chunk(layer).partition("#")[0]
    named = [name for name in weights if layer in (name, name.rpartition(".")[0])]
    names = dict.fromkeys([*runner.weights_of(layer), *named])
    return [name for name in names if name in weights and is_float(weights[name].dtype) and weights[name].size]


def likeliest_layouts(have: Array, sources: list[Array]) -> list[Array]:
    """Those that have most in common with what is there come first. None, if one of them is there already."""
    found = [layout.apply(source) for source in sources for layout in layouts(source.shape, have.shape)]
    if any(np.array_equal(values.astype(have.dtype), have) for values in found):
        return []
    return sorted(found, key=lambda values: -round(_share_alike(values, have), 1))


def reference_weights(reference: Runner, port: Runner, fault: Divergence, port_layer: str) -> Iterator[Arrays]:
    """By the port runner's names. Shapes can't show whether a square matrix is transposed, so there may be several."""
    wanted, held = reference.weights(), port.weights()
    sources = _own(reference, wanted, fault.layer)
    choices = {}
    for name in _own(port, held, port_layer):
        fitting = [source for source in sources if wanted[source].size == held[name].size]
        fitting = [source for source in fitting if source == name] or fitting
        fitting = [source for source in fitting if part_of(source) == part_of(name)] or fitting
        if found := likeliest_layouts(held[name].read(), [wanted[source].read() for source in fitting]):
            choices[name] = found
    if not choices and not fault.case:
        choices = _damaged_copies([wanted[name].read() for name in sources], held)
    for values in islice(product(*choices.values()), _MOST_GUESSES) if choices else ():
        yield dict(zip(choices, values, strict=True))


def _damaged_copies(sources: list[Array], held: Tensors) -> dict[str, list[Array]]:
    """For a table that the port keeps under another name, and in no layer."""
    found = {}
    for name, tensor in held.items():
        tables = [source for source in sources if source.size == tensor.size and source.ndim > 1]
        choices = likeliest_layouts(tensor.read(), tables) if tables else []
        if choices and _share_alike(choices[0], tensor.read()) > _PARTLY:
            found[name] = choices[:1]
    return found
