"""Level 1 for models of no known family: find each of the reference's tensors in the port, by its values."""

import re

from portamento.errors import some
from portamento.verification.layers import Comparison
from portamento.verification.matching.by_value import match_values
from portamento.verification.matching.links import Mapped
from portamento.verification.matching.names import part_of
from portamento.verification.pairing import kind_of
from portamento.model import Divergence
from portamento.verification.verdict import Verdict
from portamento.tensors import Tensors
from portamento.tensors.distance import distance
from portamento.tensors.dtypes import is_float


def floats(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if is_float(tensor.dtype) and tensor.size}


def layer_twins(comparison: Comparison) -> dict[str, str]:
    """The port's layer for each of the reference's, without call numbers."""
    return {re.sub(r"#\d+$", "", p.reference): re.sub(r"#\d+$", "", p.port) for p in reversed(comparison.pairs)}


def link_weights(comparison: Comparison) -> Mapped:
    twins = layer_twins(comparison)

    def hint(ours: str, theirs: str) -> float:
        return 20.0 * (
            twins.get(ours.rpartition(".")[0]) == theirs.rpartition(".")[0] and part_of(ours) == part_of(theirs)
        )

    return match_values(floats(comparison.reference.weights()), floats(comparison.port.weights()), hint)


def check_weights(verdict: Verdict, comparison: Comparison, mapped: Mapped) -> None:
    ours, theirs = floats(comparison.reference.weights()), floats(comparison.port.weights())
    found, filled = mapped.sources, mapped.targets
    lost, extra = [name for name in ours if name not in found], [name for name in theirs if name not in filled]
    if not ours or not theirs:
        return
    if not lost and not extra:
        verdict.levels.weights = "passed"
        return
    # Other values may be another way to compute the same. But outputs vouch only for what the probe reached.
    ran = {name.partition("#")[0] for take in comparison.ours.values() for name in take.values}
    twins = layer_twins(comparison)
    for name in lost:
        layer = name.rpartition(".")[0]
        twin = next(
            (n for n in extra if (n.rpartition(".")[0], part_of(n)) == (twins.get(layer, layer), part_of(name))), None
        )
        if twin is None or theirs[twin].size != ours[name].size:
            continue
        used = layer in ran
        partly = (
            kind_of(comparison.reference.layer(layer).kind) == "embedding" and theirs[twin].shape == ours[name].shape
        )
        partly = partly and distance(ours[name], theirs[twin]).changed < ours[name].size / 2
        unreached = (
            layer in comparison.reference.layers and not used and not any(layer.startswith(f"{p}.") for p in ran)
        )
        if comparison.failure or partly or unreached:
            evidence = f"{twin} doesn't hold the values of {name}, in any layout."
            verdict.fail("weights", Divergence(layer or name, "different weights", f"Load {twin}.", (evidence,)))
            return
    missing = [f"{some(names, 3)} of the {side}" for side, names in (("reference", lost), ("port", extra)) if names]
    verdict.notes.append(f"Weights were not accounted for: no twin was found by value for {', nor '.join(missing)}.")
