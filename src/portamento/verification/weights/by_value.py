"""For models of no known family: find each of the reference's tensors in the port, by its values."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from portamento.errors import some
from portamento.model import Divergence, Outcome
from portamento.model.findings import NOT_RUN, PASSED, failed
from portamento.tensors import Tensors
from portamento.tensors.dtypes import is_float
from portamento.verification.layers import Comparison
from portamento.verification.matching.by_value import match_values
from portamento.verification.matching.links import Mapped
from portamento.verification.matching.names import part_of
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
    found = mapped.sources | {source for sources in made_from.values() for source in sources}
    lost = [name for name in reference if name not in found]
    extra = [name for name in port if name not in mapped.targets and name not in made_from]
    if not lost and not extra:
        return WeightsFound(PASSED, unreached)
    # Other values may be another way to compute the same. But outputs vouch only for what the probe reached.
    left_out = comparison.left_out
    for name, twin in _namesakes(comparison, lost, extra):
        excused = any(name.startswith(f"{layer}.") for layer in left_out)
        if (comparison.failure or name in unreached) and not excused:
            evidence = [f"{twin} doesn't hold the values of {name}, in any layout."]
            if not comparison.failure:
                evidence.append("No input reached it, so the outputs can't show whether that matters.")
            fault = Divergence(_layer(name) or name, "different weights", f"Load {twin}.", tuple(evidence))
            return WeightsFound(failed(fault), unreached)
    if not comparison.failure and (unseen := unseen_rows(comparison, reference, {name: port[name] for name in extra})):
        return WeightsFound(failed(unseen), unreached)
    missing = [f"{some(names, 3)} of the {side}" for side, names in (("reference", lost), ("port", extra)) if names]
    note = f"Weights were not accounted for: no twin was found by value for {', nor '.join(missing)}."
    return WeightsFound(Outcome(notes=(note,)), unreached)


def _namesakes(comparison: Comparison, lost: list[str], extra: list[str]) -> Iterator[tuple[str, str]]:
    """The reference's weights whose place in the port has other values."""
    reference, port = comparison.reference.weights(), comparison.port.weights()
    twins = layer_twins(comparison)
    places = {(_layer(name), part_of(name)): name for name in extra}
    for name in lost:
        twin = places.get((twins.get(_layer(name), _layer(name)), part_of(name)))
        if twin is not None and port[twin].size == reference[name].size:
            yield name, twin
