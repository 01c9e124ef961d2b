"""The port has the reference's channels, or labels, in another order."""

import re
from functools import partial

import numpy as np

from portamento.tensors import Array
from portamento.verification.suspect import Finding, Suspect, View

_SAMPLE = 64
_MOST_CHANNELS = 60_000
_IN_PLACE = 1e-7  # of the worst row's squared error. Matching every row of a vocabulary takes seconds.
_MANY_CHANNELS = 4096  # matching them costs the square of this, so they must first be the same once sorted


def _order(reference: Array, port: Array) -> Array:
    """For each of the reference's rows, the nearest of the port's, judged on a few columns."""
    columns = np.random.default_rng(0).permutation(reference.shape[1])[:_SAMPLE]
    a, b = reference[:, columns].astype(np.float64), port[:, columns].astype(np.float64)
    lengths = np.square(b).sum(axis=1)
    order = np.arange(len(a))
    moved = np.arange(len(a))
    if len(a) > _MANY_CHANNELS:  # among fewer, such as slow sinusoids, even rows that are nearly equal may have moved
        gaps = np.square(a - b).sum(axis=1)
        moved = np.flatnonzero(gaps > _IN_PLACE * gaps.max())
    for start in range(0, len(moved), 256):
        rows = moved[start : start + 256]
        order[rows] = (lengths - 2 * a[rows] @ b.T).argmin(axis=1)
    return order


def _permutation(view: View, axis: int) -> Array | None:
    length = view.reference.shape[axis]
    reference, port = (np.moveaxis(side, axis, 0).reshape(length, -1) for side in (view.reference, view.port))
    if length > _MANY_CHANNELS and not view.agree(np.sort(reference, axis=0), np.sort(port, axis=0)):
        return None
    order = _order(reference, port)
    # Both ways round, since a reflected edge also holds nothing but the other side's frames.
    return (
        order if view.agree(reference, port[order]) and view.agree(reference[_order(port, reference)], port) else None
    )


def _is_permuted(nth: int, axis: int, length: int, suspect: Suspect) -> bool:
    """The order is found anew, since channels that were all zero on one case had any."""
    view = suspect.views[nth]
    same_channels = view.reference.shape == view.port.shape and view.port.shape[axis : axis + 1] == (length,)
    return same_channels and _permutation(view, axis) is not None


def permuted(suspect: Suspect) -> Finding | None:
    for nth, view in enumerate(suspect.views):
        if view.reference.shape != view.port.shape or not view.error.finite:
            continue
        for axis, length in reversed(list(enumerate(view.reference.shape))):
            if not 1 < length <= min(_MOST_CHANNELS, view.reference.size // 2):
                continue
            if (order := _permutation(view, axis)) is None:
                continue
            holds = partial(_is_permuted, nth, axis, length)
            moved = np.flatnonzero(order != np.arange(length))
            evidence = (
                f"{moved.size} of {length} places on axis {axis} of the {view.what} have moved: "
                f"the reference's {moved[0]} is the port's {order[moved[0]]}."
            )
            if length % 3 == 0 and re.search(r"qkv|in_proj|c_attn|query_key", suspect.culprit.reference):
                return Finding("q, k, v order", "Pack q, k and v as the reference does.", evidence, holds=holds)
            fix = "Put the layer's outputs, or the labels, in the reference's order."
            return Finding("permuted channels or vocabulary", fix, evidence, holds=holds)
    return None
