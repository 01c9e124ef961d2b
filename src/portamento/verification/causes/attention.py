"""Attention is split into another number of heads, scaled otherwise, or given q, k and v in another order."""

import math
import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any

import numpy as np

from portamento.model import Overrides
from portamento.tensors import Array
from portamento.verification.layout import aligned
from portamento.verification.suspect import Finding, Suspect

_HEADS = re.compile(r"_?((n|num|nb)_?)?(attention_|attn_|key_value_|kv_)?heads?|h")
_MOST_HEADS, _MOST_FRAMES = 64, 1500


def _with_heads(settings: dict[str, Any], width: int, have: int, want: int) -> dict[str, Any]:
    """The head count, and the attributes that were worked out from it."""
    changed: dict[str, Any] = {}
    for key, value in settings.items():
        if type(value) is int and _HEADS.fullmatch(key):
            changed[key] = want
        elif type(value) is int and value == width // have and re.search(r"head|d_?[kv]$|depth", key):
            changed[key] = width // want
        elif type(value) is float:
            powers = (p for p in (-0.5, 0.5, -0.25) if math.isclose(value, (width / have) ** p) and "drop" not in key)
            for power in powers:
                changed[key] = (width / want) ** power
    return changed


def head_count(suspect: Suspect) -> Finding | None:
    pair = suspect.culprit
    widths = {length for view in suspect.views for length in view.reference.shape[-2:]}
    for runner, layer, test in (
        (suspect.port, pair.port, suspect.mends),
        (suspect.reference, pair.reference, suspect.reproduces),
    ):
        settings = runner.settings(layer)
        have = next((v for key, v in settings.items() if type(v) is int and v > 0 and _HEADS.fullmatch(key)), None)
        for width in (width for width in widths if have and width % have == 0):
            assert have is not None
            for want in (n for n in range(1, _MOST_HEADS + 1) if width % n == 0 and n != have):
                if test(Overrides(settings={layer: _with_heads(settings, width, have, want)})):
                    right, wrong = (want, have) if runner is suspect.port else (have, want)
                    return _heads(right, wrong)
    return None


def _heads(right: int, wrong: int) -> Finding:
    evidence = f"The port computes {wrong} heads, and the reference {right}."
    return Finding(
        "head count", f"Use {right} heads. No weight's shape shows the count, so take it from the config.", evidence
    )


def _attend(qkv: tuple[Array, ...], heads: int, scale: float | None = None) -> Array:
    query, key, value = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2).astype(np.float64) for x in qkv)
    scores = query @ key.swapaxes(2, 3) * (query.shape[-1] ** -0.5 if scale is None else scale)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray((weights / weights.sum(-1, keepdims=True) @ value).swapaxes(1, 2).reshape(qkv[0].shape))


def _projections(suspect: Suspect, shape: tuple[int, ...]) -> Iterator[tuple[Array, ...]]:
    recent = [values for name, values in suspect.recent() if not name.startswith(("input ", "its "))]
    yield from permutations([values for values in recent if values.shape == shape][:3][::-1], 3)
    yield from (tuple(np.split(values, 3, -1)) for values in recent if values.shape == (*shape[:2], 3 * shape[2]))


def attention_formula(suspect: Suspect) -> Finding | None:
    """Work the attention out from the reference's q, k and v, and find what change gives the port's result."""
    view = suspect.views[0]
    if (
        suspect.own
        or view.reference.ndim != 3
        or view.reference.shape[1] > _MOST_FRAMES
        or aligned(view.port, view.reference) is None
    ):
        return None
    width = view.reference.shape[2]
    counts = [n for n in range(1, _MOST_HEADS + 1) if width % n == 0]
    for qkv in _projections(suspect, view.reference.shape):
        heads = next((n for n in counts if view.agree(_attend(qkv, n), view.reference)), None)
        if heads is None:
            continue
        if other := next((n for n in counts if view.agree(_attend(qkv, n), view.port)), None):
            return _heads(heads, other)
        for order in permutations(range(3)):
            if view.agree(_attend(tuple(qkv[n] for n in order), heads), view.port):
                used = ", ".join("qkv"[n] for n in order)
                return Finding(
                    "q, k, v order", "Unpack the three as q, k, v.", f"The port uses them in the order {used}."
                )
        for scale in (1.0, width**-0.5, heads / width, (width / heads) ** 0.5):
            if view.agree(_attend(qkv, heads, scale), view.port):
                fix = f"Scale the attention scores by 1 / sqrt({width // heads}), the width of one head."
                return Finding("constant scale", fix, f"The port scales the attention scores by {scale:.4g}.")
    return None
