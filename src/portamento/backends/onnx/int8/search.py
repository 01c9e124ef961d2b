"""Choose a scheme for each weight of a graph, and write the result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from portamento.backends.export import Lowered, Lowering
from portamento.backends.onnx.graph import OnnxGraph
from portamento.backends.onnx.int8.folding import fold_weights
from portamento.backends.onnx.int8.lengths import length_roundings, sources_of
from portamento.backends.onnx.int8.listening import InputLevels
from portamento.backends.onnx.int8.schemes import Rewriter, times_of
from portamento.backends.onnx.int8.trials import PartialRun, Trials
from portamento.backends.onnx.int8.weights import Weight, weights_of
from portamento.backends.onnx.layers import FLOAT, INT8, INT8_FRAMES
from portamento.backends.onnx.quantise import CPU_NOTES, this_cpu
from portamento.backends.onnx.storing import nodes_of, store
from portamento.errors import PortamentoError, some
from portamento.measure.outputs import RUIN, damage_of_outputs
from portamento.measure.sensitivity import LEAST_SHARE, Choice, Damage, Option, choose_among
from portamento.model import CannotRun
from portamento.tasks.audio import GeneratedAudio
from portamento.tensors import Array

_SPARE_PRICE = 1.15  # time and size are half of the price each, so either may grow by 30%
_MARGIN = 0.9  # of the budget, since `verify` tries other inputs too


class _Measuring:
    """Layers are ranked on the half of the feeds that int8 harms most. A whole choice is measured on all of them."""

    def __init__(self, trials: Trials, exact: Sequence[list[Array]], lowering: Lowering) -> None:
        self._trials = trials
        self._exact = exact
        self._lowering = lowering
        self._feeds = range(len(exact))
        self._of_all, self.budget = self._measure(self._feeds)
        self._hardest = list(self._feeds)
        self._of_hardest = self._of_all
        self._whole_run = cache(lambda schemes, feed, pinned: trials.run(dict(schemes), feed, pinned))

    def _measure(self, feeds: Sequence[int]) -> tuple[Any, float]:
        return damage_of_outputs([self._exact[feed] for feed in feeds], self._lowering.task, self._lowering.budget)

    def _damage(self, measure: Any, runs: Sequence[PartialRun]) -> Damage:
        damage = measure([self._trials.outputs_of(run) for run in runs])
        smooth = math.hypot(damage.smooth, max(run.drift for run in runs))
        return Damage(smooth if smooth < RUIN else RUIN, damage.cost)

    def rank_feeds(self, cheapest: Mapping[str, str]) -> None:
        harm = {
            feed: self._damage(self._measure([feed])[0], [self._whole_run(tuple(cheapest.items()), feed, True)]).smooth
            for feed in self._feeds
        }
        count = max(len(harm) // 2, 1)
        self._hardest = sorted(harm, key=lambda feed: -harm[feed])[:count]
        self._of_hardest = self._measure(self._hardest)[0]
        self._trials.keep_exact_runs(self._hardest)

    def of_a_layer(self, schemes: Mapping[str, str]) -> Damage:
        """With the exact run's lengths: whether one duration is rounded up or down is luck, and would hide the rest."""
        return self._damage(self._of_hardest, [self._trials.run(schemes, feed, True) for feed in self._hardest])

    def of_a_choice(self, schemes: Mapping[str, str]) -> Damage:
        key = tuple(schemes.items())
        pinned = [self._whole_run(key, feed, True) for feed in self._feeds]
        damage = self._damage(self._of_all, pinned)
        if not any(run.other_lengths for run in pinned):
            return damage
        free = [self._whole_run(key, feed, False) if run.other_lengths else run for feed, run in enumerate(pinned)]
        return replace(damage, cost=self._damage(self._of_all, free).cost)


def _options(weights: Sequence[Weight], work: Mapping[str, float], opset: int) -> dict[str, list[Option]]:
    """Time and size count alike, each as a share of the least that the whole graph could take."""
    times = {weight.name: times_of(weight, opset) for weight in weights}
    least_time = sum(work[name] * min(known.values()) for name, known in times.items()) or 1.0
    least_bytes = sum(weight.tensor.size for weight in weights)

    def option(weight: Weight, scheme: str, time: float) -> Option:
        nbytes = weight.tensor.nbytes if scheme == FLOAT else weight.tensor.size
        return Option(scheme, work[weight.name] * time / least_time + nbytes / least_bytes)

    return {weight.name: [option(weight, *way) for way in times[weight.name].items()] for weight in weights}


def _choose(
    weights: Sequence[Weight], options: Mapping[str, Sequence[Option]], measuring: _Measuring
) -> tuple[Choice, dict[str, str]]:
    """And the scheme of each weight that is rounded."""

    def rounded(levels: Mapping[str, int]) -> dict[str, str]:
        schemes = {name: options[name][level].scheme for name, level in levels.items()}
        return {name: scheme for name, scheme in schemes.items() if scheme != FLOAT}

    def damage(levels: Mapping[str, int]) -> Damage:
        measure = measuring.of_a_choice if len(levels) == len(options) else measuring.of_a_layer
        return measure(rounded(levels))

    measuring.rank_feeds(rounded(dict.fromkeys(options, 0)))
    sizes = {weight.name: weight.tensor.size for weight in weights}
    choice = choose_among(options, sizes, damage, _MARGIN * measuring.budget, _SPARE_PRICE)
    layers = [replace(chosen, layer=weight.layer) for chosen, weight in zip(choice.layers, weights, strict=True)]
    schemes = {name: scheme for name, scheme in choice.schemes.items() if scheme != FLOAT}
    met = choice.cost <= measuring.budget
    return replace(choice, layers=layers, budget=measuring.budget, met=met, of="weights"), schemes


def _setting_lengths(weights: Sequence[Weight], nodes: Sequence[Any], roundings: set[str]) -> list[Weight]:
    """Those that the output's length depends on, unless too little would be left without them."""
    sources = sources_of(nodes, roundings)
    found = [weight for weight in weights if weight.name in sources]
    share = sum(weight.tensor.size for weight in found) / sum(weight.tensor.size for weight in weights)
    return found if share <= 1 - LEAST_SHARE else []


def to_int8(graph: OnnxGraph, lowering: Lowering) -> Lowered:
    """`graph` is the source's, and is used up."""
    fold_weights(graph)
    weights = weights_of(graph)
    if not weights:
        raise PortamentoError(
            "the graph has nothing to quantise: no float32 matrix, conv, recurrent layer or embedding of 64 values",
            "Leave --quantize out.",
        )
    cpu = lowering.options.get("cpu") or this_cpu()
    opset = graph.model.opset_imports[""]
    nodes = nodes_of(graph)
    rewriter = Rewriter(weights, opset, 63 if cpu == "any" else 127)
    roundings = length_roundings(nodes, {weight.name for weight in weights})
    trials = Trials(graph, rewriter, roundings, lowering.feeds)
    takes_any_length = isinstance(lowering.task, GeneratedAudio)
    notes = []
    try:
        heard = InputLevels(weights)
        exact = [trials.outputs_of(trials.listen(feed, heard.hear)) for feed in range(len(lowering.feeds))]
        rewriter.loudness = heard.loudness()
        measuring = _Measuring(trials, exact, lowering)
        options = _options(weights, heard.work, opset)
        if roundings and not takes_any_length and (kept := _setting_lengths(weights, nodes, roundings)):
            options |= {weight.name: options[weight.name][-1:] for weight in kept}
            notes.append(f"These stay float, since they set the output's length: {some(one.layer for one in kept)}.")
        choice, schemes = _choose(weights, options, measuring)
    except CannotRun as error:
        raise PortamentoError(
            f"the graph can't be run to measure what int8 costs: {error}",
            "Give inputs that it takes, with --inputs FILE.",
        ) from error
    if choice.met:
        store(graph, *rewriter.rewritten(nodes, schemes), lowering.output)
    if {INT8, INT8_FRAMES} & set(schemes.values()):
        notes.append(CPU_NOTES[cpu])
    if idle := [one.layer for one in choice.layers if not one.cost and one.scheme != FLOAT]:
        notes.append(f"No input showed what int8 costs in {some(idle)}. Give some that reach it, with --inputs.")
    return Lowered(choice, tuple(notes))
