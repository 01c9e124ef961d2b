"""Which keys each query sees, and how attention's scores are scaled."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from portamento.model.tape import Call, Edits
from portamento.tensors import Array
from portamento.tensors.size import masked
from portamento.verification.operations.branch import MOVES
from portamento.verification.operations.equals import visible_in
from portamento.verification.rewrites.bands import Band, band_of, bands_near
from portamento.verification.rewrites.experiment import NOTHING, Experiment, Rewrite

FUSED = "scaled_dot_product_attention"
PRODUCTS = ("matmul", "bmm", "einsum", "baddbmm")
_MASKING = {"add", "masked_fill", "where", *MOVES}
_MASKED_PRODUCT = "baddbmm"  # with which nn.MultiheadAttention adds its mask
_MOST_MASKS = 4

Visible = Callable[[Experiment, Array], Array]
"""From the (..., queries, keys) that a model sees, to those that it is to see."""


def _fused_visible(arguments: Any) -> Array:
    query, key, mask = arguments["query"], arguments["key"], arguments.get("attn_mask")
    visible = np.ones((query.shape[-2], key.shape[-2]), bool)
    if arguments.get("is_causal"):
        visible = np.tril(visible)
    if mask is None:
        return visible
    hidden = ~mask if mask.dtype == bool else masked(mask)
    return visible if hidden is None else visible & ~hidden


def _fused_seeing(seeing: Callable[[Array], Array], call: Call) -> Any:
    mask, dtype = call.arguments.get("attn_mask"), call.arguments["query"].dtype
    before = _fused_visible(call.arguments)
    bias = 0 if mask is None or mask.dtype == bool else np.where(before, mask, 0)
    return call(attn_mask=np.where(seeing(before), bias, -np.inf).astype(dtype), is_causal=False)


def _product_seeing(seeing: Callable[[Array], Array], call: Call) -> Any:
    mask = call.arguments["input"]
    before = _open_visible(mask)
    return call(input=np.where(seeing(before), np.where(before, mask, 0), -np.inf).astype(mask.dtype))


def _open_visible(scores: Array) -> Array:
    hidden = masked(scores)
    return np.ones(scores.shape, bool) if hidden is None else ~hidden


def _unmasked_scores(experiment: Experiment, key: int) -> int | None:
    """The key of a softmax's input from before any mask, if that is the product of two values."""
    branch = experiment.branch
    scores = branch.value(key)
    if scores is None or scores.ndim < 3 or not any(branch.name(at) in PRODUCTS for at in branch.upstream([key])[-24:]):
        return None
    while (values := branch.value(key)) is not None and masked(values) is not None:
        if branch.made_by(key) == _MASKED_PRODUCT:
            return key
        reads = branch.steps[branch.makers[key]].reads if branch.made_by(key) in _MASKING else ()
        fitting = [one for one in reads if np.size(branch.tape.values.get(one, 0)) == scores.size]
        signals = [one for one in fitting if visible_in(branch.tape.values[one]) is None]
        if not signals:
            return None
        key = signals[0]
    return key


class TapedAttention:
    """One attention on a tape: a fused call, or a softmax over products."""

    def __init__(self, experiment: Experiment, index: int, unmasked: int | None) -> None:
        self.experiment, self.index, self._unmasked = experiment, index, unmasked

    @cached_property
    def visible(self) -> Array:
        branch = self.experiment.branch
        step = branch.steps[self.index]
        tensors = [branch.tape.values[key] for key in step.reads]
        if self._unmasked is not None:
            return _open_visible(tensors[0])
        given = dict(zip(("query", "key", "value", "attn_mask"), tensors, strict=False))
        return _fused_visible(given | {"is_causal": step.operation.arguments.get("is_causal")})

    def seeing(self, visible: Visible) -> Callable[[Experiment], Edits]:
        def edits(other: Experiment) -> Edits:
            def with_the_new_mask(call: Call, raw: Array) -> Any:
                scores = call.arguments["input"]
                return call(input=np.where(visible(other, _open_visible(scores)), raw.reshape(scores.shape), -np.inf))

            if self._unmasked is None:
                return self.experiment.at(self.index, partial(_fused_seeing, partial(visible, other)))(other)
            branch = self.experiment.branch
            if branch.made_by(self._unmasked) == _MASKED_PRODUCT:
                edit = partial(_product_seeing, partial(visible, other))
                return self.experiment.at(branch.makers[self._unmasked], edit)(other)
            return self.experiment.using(self.index, self._unmasked, with_the_new_mask)(other)

        return edits

    def scaled(self, factor: float) -> Callable[[Experiment], Edits]:
        key = "query" if self._unmasked is None else "input"
        return self.experiment.at(self.index, lambda call: call(**{key: call.arguments[key] * factor}))


def attentions(experiment: Experiment) -> Iterator[TapedAttention]:
    for index, step in experiment.steps([FUSED, "softmax"]):
        if any(experiment.branch.value(key) is None for key in step.reads):
            continue
        if step.operation.name == FUSED:
            yield TapedAttention(experiment, index, None)
        elif (unmasked := _unmasked_scores(experiment, step.reads[0])) is not None:
            yield TapedAttention(experiment, index, unmasked)


def _others_masks(experiment: Experiment, shape: tuple[int, ...]) -> list[Array]:
    """Those that the other model's unequal steps read or make, latest first. True may mean seen or hidden."""
    other, found = experiment.other, []
    keys = [key for at in other.unequal for key in (*other.steps[at].reads, *other.steps[at].writes)] if other else []
    for key in dict.fromkeys(reversed(keys)):
        values = other.value(key) if other else None
        fits = values is not None and values.ndim >= 2 and values.shape[-2:] in (shape[-2:], (1, shape[-1]))
        if fits and values is not None and (visible := visible_in(values)) is not None:
            found += [visible] if masked(values) is not None else [visible, ~visible]
    return found[: 2 * _MOST_MASKS]


def _as_the_other(nth: int, experiment: Experiment, visible: Array) -> Array:
    return _others_masks(experiment, visible.shape)[nth] & np.ones(visible.shape, bool)


def _cause(old: Band | None, new: Band | None) -> str:
    if old is None or new is None:
        return "attention mask (its chunks or windows)"
    if new.from_the_start:
        return "causal mask that ignores the cache's position"
    if old.ahead != new.ahead and {old.ahead, new.ahead} & {0, -1}:
        return "causal mask" if old.back == new.back else "causal and sliding-window mask"
    return "sliding-window mask" if old != new else "attention mask"


def _banded(band: Band, experiment: Experiment, visible: Array) -> Array:
    return band.in_place_of(visible)


def _without_padding(experiment: Experiment, visible: Array) -> Array:
    return Band.around(visible).limits(visible.shape)


def attention_mask(experiment: Experiment) -> Iterator[Rewrite]:
    for attention in attentions(experiment):
        index, shape = attention.index, attention.visible.shape
        old = band_of(attention.visible)
        was = str(old) if old else f"{experiment.own} mask"
        masks = _others_masks(experiment, shape)
        others = [band_of(np.broadcast_to(mask, (*mask.shape[:-2], *shape[-2:]))) for mask in masks]
        for band in dict.fromkeys([*others, *bands_near(old or Band(None, 0), shape), Band(None, 0)]):
            if band and band != old:
                yield Rewrite(_cause(old, band), was, str(band), index, attention.seeing(partial(_banded, band)))
        if old and not np.all(attention.visible == old.limits(shape)):
            cause = "padding that leaks (its mask is missing)"
            yield Rewrite(cause, "the padding's mask", NOTHING, index, attention.seeing(_without_padding))
        for nth, band in enumerate(others):
            edits = attention.seeing(partial(_as_the_other, nth))
            yield Rewrite(_cause(old, band), f"{experiment.own} mask", f"{experiment.others} mask", index, edits)


def attention_scale(experiment: Experiment) -> Iterator[Rewrite]:
    for attention in attentions(experiment):
        starts = [2.0**power for power in (-3, -1.5, -0.5, 0.5, 1.5, 3)]
        if factor := experiment.fit(attention.scaled, starts):
            ratio = 1 / factor if experiment.on_port else factor
            right, wrong = "the reference's scale for the scores", f"one {ratio:.4g} times as large"
            was, becomes = (wrong, right) if experiment.on_port else (right, wrong)
            yield Rewrite("attention scale (a constant scale)", was, becomes, attention.index, attention.scaled(factor))
