"""A tensor holds other values than it should: another tensor's, or none that were ever loaded."""

import re
from collections.abc import Collection
from itertools import islice, permutations, product

import numpy as np

from portamento.model import Overrides
from portamento.tensors import Array, Tensors
from portamento.tensors.size import numeric
from portamento.verification.layout import layouts
from portamento.verification.matching.names import packing_place, part_of
from portamento.verification.suspect import Finding, Suspect

_MOST_EXPERIMENTS = 24


def _same_values(a: Array, b: Array) -> bool:
    if a.size != b.size or not np.isclose(a.max(), b.max(), 1e-6, 0):
        return False
    return bool(np.allclose(np.sort(numeric(a), axis=None), np.sort(numeric(b), axis=None), 1e-6, 0))


def _swap(name: str, other: str) -> Finding:
    places = {packing_place(name), packing_place(other)}
    cause = "swapped tensors (q, k, v order)" if len(places - {3}) == 2 else "swapped tensors"
    return Finding(
        cause,
        f"Check the names in the mapping: {name} and {other}.",
        f"With the values of {other} in {name}, the error goes.",
    )


def _holder(values: Array, tensors: Tensors, but: Collection[str]) -> str | None:
    alike = (name for name, tensor in tensors.items() if name not in but and tensor.size == values.size)
    return next((name for name in alike if np.ptp(values) and _same_values(tensors[name].read(), values)), None)


def _misplaced(name: str, have: Array, right: Array, suspect: Suspect) -> Finding | None:
    """It holds another of the reference's tensors. That its own values are elsewhere too may be only a spare copy."""
    source = None if _same_values(have, right) else _holder(have, suspect.reference.weights(), ())
    if source is None:
        return None
    if other := _holder(right, suspect.port.weights(), [name]):
        return _swap(name, other)
    evidence = f"{name} holds the reference's {source}. With its own values, the error goes."
    return Finding("swapped tensors (different weights)", f"Check the name that {name} is loaded from.", evidence)


def wrong_values(suspect: Suspect) -> Finding | None:
    """Put the reference's tensors into the layer. If that mends it, say what was there."""
    reference, port = suspect.reference.weights(), suspect.port.weights()
    sources = suspect.reference.weights_of(suspect.culprit.reference)
    have, wanted = {}, {}
    for name in suspect.port.weights_of(suspect.culprit.port):
        fitting = [source for source in sources if reference[source].size == port[name].size]
        fitting = [source for source in fitting if part_of(source) == part_of(name)] or fitting
        if len(fitting) == 1 and port[name].size:
            have[name], wanted[name] = port[name].read(), reference[fitting[0]].read()
    choices = {
        name: [layout.apply(wanted[name]) for layout in layouts(wanted[name].shape, have[name].shape)] for name in have
    }
    choices = {
        name: options for name, options in choices.items() if not any(np.array_equal(o, have[name]) for o in options)
    }
    for values in islice(product(*choices.values()), _MOST_EXPERIMENTS) if choices else ():
        right = dict(zip(choices, values, strict=True))
        if suspect.mends(Overrides(weights=right)):
            name = max(right, key=lambda name: right[name].size)
            return _misplaced(name, have[name], right[name], suspect) or describe_difference(
                name, numeric(have[name]), numeric(right[name])
            )
    return None


def _base_of(frequencies: Array) -> float | None:
    """If they fall from 1 as `base ** -(i / n)` does."""
    falling = frequencies.ravel().astype(np.float64)
    if falling.size < 3 or falling[0] != 1 or not 0 < falling[1] < 1:
        return None
    geometric = np.allclose(falling, falling[1] ** np.arange(falling.size), 1e-3, 0)
    return float(f"{falling[1] ** -falling.size:.3g}") if geometric else None


def describe_difference(name: str, have: Array, right: Array) -> Finding:
    evidence = f"With the reference's values in {name}, the error goes."
    load = f"Load {name}: check that its key is in the mapping, and load strictly."
    if not np.isfinite(have).all():
        return Finding("damaged tensor", load, f"{name} holds NaN or infinity. {evidence}")
    if not have.any():
        cause = "lost bias (left zero)" if part_of(name) == "bias" else "tensor left zero"
        return Finding(cause, load, f"{name} is all zeros. {evidence}")
    if have.size > 1 and not np.ptp(have):
        return Finding("tensor left at its initial value", load, f"{name} is all {have.flat[0]:g}. {evidence}")
    if (base := _base_of(have)) and (right_base := _base_of(right)):
        fix = f"Make {name} with a base of {right_base:g}, not {base:g}."
        return Finding("base of RoPE's or the sinusoids' frequencies (different weights)", fix, evidence)
    if _same_values(have, right):
        cause = "q, k, v order" if re.search(r"qkv|in_proj", name) else "permuted channels or vocabulary"
        return Finding(cause, f"Put the rows or columns of {name} in the reference's order.", evidence)
    gain = float(np.vdot(have, right) / np.vdot(right, right)) if right.any() else 0.0
    if np.allclose(have, right * gain, 1e-5, 1e-8):
        return Finding(
            "constant scale", f"Divide {name} by {gain:.6g}.", f"{name} is the reference's times {gain:.6g}."
        )
    offset = float(np.mean(have - right))
    if np.allclose(have, right + offset, 1e-5, 1e-6):
        return Finding(
            "constant offset", f"Subtract {offset:.6g} from {name}.", f"{name} is the reference's plus {offset:.6g}."
        )
    # Unrelated values correlate by about 1 / sqrt(n).
    if (
        have.size > 3
        and np.ptp(right)
        and abs(np.corrcoef(have.ravel(), right.ravel())[0, 1]) < min(4 / have.size**0.5 + 0.05, 0.9)
    ):
        return Finding("tensor left random", load, f"{name} is unrelated to the reference's. {evidence}", general=True)
    fix = f"Load {name} from the same checkpoint as the reference."
    return Finding("different weights", fix, evidence, general=True)


def swapped_nearby(suspect: Suspect) -> Finding | None:
    """Without the reference's weights, try the port's own tensors of the same shape, nearest first."""
    weights, own = suspect.port.weights(), suspect.port.weights_of(suspect.culprit.port)
    names = list(weights)
    for a, b in permutations(own, 2):
        if (
            a < b
            and weights[a].shape == weights[b].shape
            and suspect.mends(Overrides(weights={a: weights[b].read(), b: weights[a].read()}))
        ):
            return _swap(a, b)
    for name in own:
        alike = [other for other in names if other not in own and weights[other].shape == weights[name].shape]
        for other in sorted(alike, key=lambda other: abs(names.index(other) - names.index(name)))[
            : _MOST_EXPERIMENTS // 2
        ]:
            whole = {n: f"{other.rpartition('.')[0]}.{n.rpartition('.')[2]}" for n in own}
            whole = {n: o for n, o in whole.items() if o in weights and weights[o].shape == weights[n].shape}
            for moves in ({name: other}, *([whole] if len(whole) > 1 and name == own[0] else [])):
                if suspect.mends(Overrides(weights={n: weights[o].read() for n, o in moves.items()})):
                    return _swap(name, other)
    return None
