"""Any float32 ONNX graph in float16, but for what would overflow, underflow or cost too much."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from portamento.backends.export import Lowered, Lowering
from portamento.backends.onnx.draws import fix_noise
from portamento.backends.onnx.graph import OnnxGraph, read_graph
from portamento.backends.onnx.halving.flow import key_of
from portamento.backends.onnx.halving.layers import Candidates
from portamento.backends.onnx.halving.peaks import out_of_range
from portamento.backends.onnx.halving.rewriting import halved
from portamento.backends.onnx.sessions import WholeSession
from portamento.backends.onnx.storing import nodes_of, store
from portamento.errors import PortamentoError, some
from portamento.formats.reading import read_file
from portamento.measure.groups import choose_in_groups
from portamento.measure.outputs import RUIN, damage_of_outputs
from portamento.measure.sensitivity import Damage
from portamento.model import CannotRun

_SCHEMES = ("float16", "with float16 weights and float32 arithmetic", "float32")
_HALF, _WEIGHTS_ONLY, _EXACT = range(3)


def _run(lowering: Lowering, trial: OnnxGraph) -> list[list[Any]]:
    """Its outputs on each feed. The trial is used up."""
    fix_noise(trial.model)
    session = WholeSession(lowering.source, trial, None, 0)
    return [session.run(feed) for feed in lowering.feeds]


def to_float16(lowering: Lowering) -> Lowered:
    graph = read_graph(read_file(lowering.source))
    candidates = Candidates(graph)
    layers = candidates.layers
    sizes = {name: sum(graph.tensors[weight].size for weight in layer.weights) for name, layer in layers.items()}
    if not any(sizes.values()):
        raise PortamentoError(
            "the graph has no float32 weights that float16 can hold, so nothing would be saved", "Leave --dtype out."
        )

    run = partial(_run, lowering)
    measure, budget = damage_of_outputs(run(graph.copy()), lowering.task, lowering.budget)
    products = {layer.node for layer in layers.values() if layer.node}
    barred = out_of_range(graph, set(map(key_of, candidates.nodes(products))), run) if products else set()

    def at(levels: Mapping[str, int]) -> OnnxGraph:
        weights = [weight for name, level in levels.items() if level < _EXACT for weight in layers[name].weights]
        seeds = {layers[name].node for name, level in levels.items() if level == _HALF}
        return halved(graph, weights, set(map(key_of, candidates.nodes(seeds, barred))))

    def damage(levels: Mapping[str, int]) -> Damage:
        try:
            return measure(run(at(levels)))
        except CannotRun:  # a rounded value became a shape or an index, or onnxruntime has no such kernel
            return Damage(RUIN, RUIN)

    first = {name: _HALF if layer.node in products - barred else _WEIGHTS_ONLY for name, layer in layers.items()}
    choice = choose_in_groups(sizes, first, _SCHEMES, damage, budget)
    if choice.met:
        result = at({layer: _SCHEMES.index(scheme) for layer, scheme in choice.schemes.items()})
        store(result, nodes_of(result), {}, lowering.output)
    notes = []
    if beyond := [name for name, layer in layers.items() if layer.node in barred]:
        notes.append(f"These layers compute in float32, as their values are too large or too small: {some(beyond)}.")
    return Lowered(choice, tuple(notes))
