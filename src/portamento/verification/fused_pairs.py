"""Second thoughts about pairs that differ. A fault nearby keeps them from healing, and they would get the blame."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from portamento.model import Runner
from portamento.tensors.size import Size
from portamento.verification.pairing import Pair, agree, kind_of
from portamento.verification.runs import Run

_FOLDED_INTO = ("conv", "transposed conv", "linear")


def reconsidered(pairs: list[Pair], reference: Runner, port: Runner, runs: tuple[Run, Run]) -> list[Pair]:
    """In the reference's order."""
    kept = [pair for pair in pairs if not _is_a_wild_guess(pair, runs)]
    folds = dict(_folds(kept, reference, port, runs))
    return [folds.get(pair, pair) for pair in kept]


def _is_a_wild_guess(pair: Pair, runs: tuple[Run, Run]) -> bool:
    """Paired by order, with another size and another number of axes."""
    a, b = runs[0].values[pair.reference], runs[1].values[pair.port]
    ranks = {np.count_nonzero(np.not_equal(tensor.shape, 1)) for tensor in (a, b)}
    return pair.by == "order" and a.size != b.size and len(ranks) > 1


def _folds(pairs: list[Pair], reference: Runner, port: Runner, runs: tuple[Run, Run]) -> Iterator[tuple[Pair, Pair]]:
    """Where the port has no layer for the batch norm after a conv, its conv gives that norm's output."""
    wanted, found = runs
    following = dict(zip(wanted.values, list(wanted.values)[1:], strict=False))
    paired = {pair.reference for pair in pairs}
    port_has_norms = any(kind_of(port.layer(name).kind.replace("_", "")) == "batch norm" for name in found.values)
    for pair in () if port_has_norms else pairs:
        norm = following.get(pair.reference, "")
        folds = kind_of(reference.layer(pair.reference).kind) in _FOLDED_INTO and norm not in paired
        if not folds or pair.by == "user" or kind_of(reference.layer(norm).kind) != "batch norm":
            continue
        noise = wanted.noise.get(pair.reference, Size())
        if not agree(wanted.values[pair.reference].read(), found.values[pair.port].read(), noise):
            yield pair, replace(pair, reference=norm, by="order", firm=False, first=pair.reference)
