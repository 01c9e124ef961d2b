"""For models of no known family: find each of the reference's tensors in the port, by its values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from portamento.errors import some
from portamento.model import Divergence, Outcome
from portamento.model.findings import NOT_RUN, PASSED, failed
from portamento.tensors import Tensors
from portamento.tensors.distance import distance
from portamento.tensors.dtypes import FLOAT32, is_float
from portamento.verification.healing import NEARLY
from portamento.verification.layers import Comparison
from portamento.verification.matching.by_value import match_values
from portamento.verification.matching.fused import with_fused
from portamento.verification.matching.links import Mapped
from portamento.verification.matching.names import part_of
from portamento.verification.originals import find_originals
from portamento.verification.unrounding import constants_of, epsilons_of
from portamento.verification.weights.tables import unseen_rows
from portamento.verification.weights.unreached import unreached_weights


@dataclass(frozen=True)
class WeightsFound:
    outcome: Outcome
    unreached: tuple[str, ...] = ()
    """The reference's weights that no input reached."""


def floats(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if is_float(tensor.dtype) and tensor.size}


def layer_twins(comparison: Comparison) -> dict[str, str]:
    """The port's layer for each of the reference's, without call numbers."""
    return {re.sub(r"#\d+$", "", p.reference): re.sub(r"#\d+$", "", p.port) for p in reversed(comparison.pairs)}


def link_weights(comparison: Comparison) -> Mapped:
    twins = layer_twins(comparison)

    def hint(reference: str, port: str) -> float:
        same_layer = twins.get(_layer(reference)) == _layer(port)
        return 20.0 if same_layer and part_of(reference) == part_of(port) else 0.0

    return match_values(floats(comparison.reference.weights()), floats(comparison.port.weights()), hint)


def _layer(weight: str) -> str:
    return weight.rpartition(".")[0]


def check_by_value(comparison: Comparison, mapped: Mapped, made_from: Mapping[str, tuple[str, ...]]) -> WeightsFound:
    """`made_from` has the reference's weights behind each of the port's that was restored from its rounding."""
    reference, port = floats(comparison.reference.weights()), floats(comparison.port.weights())
    unreached = () if comparison.failure else unreached_weights(comparison)
    if not reference or not port:
        return WeightsFound(NOT_RUN, unreached)
    # A graph holds its scalars as tensors, and layers that agree vouch for them.
    unlinked = {name: tensor for name, tensor in port.items() if name not in mapped.targets and tensor.size > 1}
    if not comparison.failure:
        # Other values may be another way to compute the same. But outputs vouch only for what the probe reached.
        if fault := _unreached_fault(comparison, mapped, unreached) or unseen_rows(comparison, reference, unlinked):
            return WeightsFound(failed(fault), unreached)
        if any(name not in made_from for name in unlinked):
            fused = with_fused(mapped, reference, port).links[len(mapped.links) :]
            made_from = {**{name: link.sources for link in fused for name in link.targets}, **made_from}
        unknown = {name: tensor for name, tensor in unlinked.items() if name not in made_from}
        made_from = {**made_from, **_refolded(comparison, reference, unknown)}
    found = mapped.sources | {source for sources in made_from.values() for source in sources}
    lost = [name for name in reference if name not in found]
    extra = [name for name in unlinked if name not in made_from]
    if not lost and not extra:
        return WeightsFound(PASSED, unreached)
    for name, twin in _namesakes(comparison, lost, extra) if comparison.failure else ():
        return WeightsFound(failed(_different(name, twin)))
    missing = [f"{some(names, 3)} of the {side}" for side, names in (("reference", lost), ("port", extra)) if names]
    note = f"Weights were not accounted for: no twin was found by value for {', nor '.join(missing)}."
    return WeightsFound(Outcome(notes=(note,)), unreached)


def _different(name: str, twin: str, *more: str) -> Divergence:
    evidence = f"{twin} doesn't hold the values of {name}."
    return Divergence(_layer(name) or name, "different weights", f"Load {twin}.", (evidence, *more))


def _unreached_fault(comparison: Comparison, mapped: Mapped, unreached: Sequence[str]) -> Divergence | None:
    """A weight that no input reached has to be in its own place, as it is."""
    reference, port = comparison.reference.weights(), comparison.port.weights()
    wanted = [name for name in unreached if not any(name.startswith(f"{layer}.") for layer in comparison.left_out)]
    for name, twin in _namesakes(comparison, wanted, list(port)):
        if comparison.reference.framework == comparison.port.framework and reference[name].shape == port[twin].shape:
            same = distance(reference[name], port[twin]).relative < NEARLY
        else:
            same = any(name in link.sources and twin in link.targets for link in mapped.links)
        if not same:
            advice = f"If it is never used, leave it out with the pairs: {{{_layer(name)!r}: None}}."
            return _different(
                name, twin, "No input reached it, so the outputs can't show whether that matters.", advice
            )
    return None


def _refolded(comparison: Comparison, reference: Tensors, extra: Tensors) -> dict[str, tuple[str, ...]]:
    """Weights that a converter folded, fused or repacked, and the reference's that each is wholly made from."""
    runner, inputs = comparison.reference, next(iter(comparison.port_runs.values())).case.inputs
    constants, epsilons = partial(constants_of, runner, inputs), partial(epsilons_of, runner)
    searched = {name: tensor for name, tensor in extra.items() if tensor.dtype == FLOAT32}
    if not searched:
        return {}
    originals = find_originals(searched, reference, constants=constants, epsilons=epsilons)
    return {name: sources for name, sources in originals.sources.items() if name not in originals.lost}


def _namesakes(comparison: Comparison, lost: list[str], extra: list[str]) -> Iterator[tuple[str, str]]:
    """Each of these weights of the reference's, with the one of the port's that is in its place."""
    reference, port = comparison.reference.weights(), comparison.port.weights()
    twins = layer_twins(comparison)
    places = {(_layer(name), part_of(name)): name for name in extra}
    for name in lost:
        twin = places.get((twins.get(_layer(name), _layer(name)), part_of(name)))
        if twin is not None and port[twin].size == reference[name].size:
            yield name, twin
