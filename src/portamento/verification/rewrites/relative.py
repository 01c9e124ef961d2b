"""The shift that lines up the scores of relative positions, as Transformer-XL and the Conformer have it."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from portamento.model.tape import Call, Edits
from portamento.tensors import Array
from portamento.verification.operations.branch import MOVES
from portamento.verification.rewrites.experiment import Experiment, Rewrite
from portamento.verification.rewrites.masks import PRODUCTS
from portamento.verification.rewrites.numbers import slices

_SKEWS = {"pad", "cat", "concat", "gather", "as_strided"}
"""What moves each row by another amount, together with a reshape."""
_CAUSE = "relative shift of the position scores"


def _shifts(experiment: Experiment) -> Iterator[tuple[int, int]]:
    """The key of a product of (..., queries, distances), and the last step that only moves its values."""
    branch = experiment.branch
    doubted = [key for index in experiment.doubted for key in (*branch.steps[index].reads, *branch.steps[index].writes)]
    moving = branch.upstream(doubted, lambda key: branch.made_by(key) in MOVES | _SKEWS)
    for step in (branch.steps[index] for index in moving if branch.name(index) in _SKEWS):
        chain = branch.upstream(step.writes, lambda key: branch.made_by(key) in MOVES | _SKEWS)
        sources = [key for at in chain for key in branch.steps[at].reads if branch.made_by(key) in PRODUCTS]
        if len(set(sources)) != 1 or np.ndim(branch.tape.values.get(sources[0], 0)) < 3:
            continue
        last, key = branch.makers[step.writes[0]], step.writes[0]
        for at in branch.downstream([key]):
            if key in branch.steps[at].reads and branch.name(at) in MOVES:
                last, key = at, branch.steps[at].writes[0]
        if {"softmax", "scaled_dot_product_attention"} & {branch.name(at) for at in branch.downstream([key])}:
            yield sources[0], last


def _columns(start: Callable[[Array, int, int], Array], call: Call, scores: Array) -> Array:
    """Each row of the result is a run of that row's scores, from a column of its own."""
    shape = np.shape(call())
    rows, columns = np.arange(shape[-2])[:, None], np.arange(shape[-1])
    chosen = start(rows, shape[-1], scores.shape[-1]) + columns
    return np.asarray(scores[..., rows, np.clip(chosen, 0, scores.shape[-1] - 1)].reshape(shape))


def _as_the_other(nth: int, experiment: Experiment, call: Call, scores: Array) -> Array:
    return _moved_by_the_other(experiment, scores, np.shape(call()))[nth]


def _moved_by_the_other(experiment: Experiment, scores: Array, shape: tuple[int, ...]) -> list[Array]:
    """The other model's values of this shape that hold nothing but its own such scores, and zeros. Latest first."""
    values = list(experiment.other.tape.values.values()) if experiment.other else []
    alike = (one for one in values if one.shape == scores.shape and np.allclose(one, scores, 1e-3, 1e-4))
    own = next(alike, None)
    if own is None:
        return []
    return [one for one in values[::-1] if one.shape == shape and np.all(np.isin(one, own) | (one == 0)) and one.any()]


def relative_shift(experiment: Experiment) -> Iterator[Rewrite]:
    branch = experiment.branch
    for key, index in dict.fromkeys(_shifts(experiment)):
        for becomes, start in {
            "the first columns, unshifted": lambda rows, keys, distances: 0 * rows,
            "the last columns, unshifted": lambda rows, keys, distances: 0 * rows + distances - keys,
        }.items():
            edits = experiment.using(index, key, partial(_columns, start))
            yield Rewrite(f"{_CAUSE} left out", "the shift", becomes, index, edits)
        for at in branch.between(key, branch.steps[index].writes[0]):
            yield from slices(experiment, at, _CAUSE)
        shape = np.shape(branch.tape.values.get(branch.steps[index].writes[0], 0))
        for nth in range(min(len(_moved_by_the_other(experiment, branch.tape.values[key], shape)), 3)):

            def borrowed(other: Experiment, nth: int = nth, key: int = key, index: int = index) -> Edits:
                return experiment.using(index, key, partial(_as_the_other, nth, other))(other)

            yield Rewrite(_CAUSE, f"{experiment.own} shift", experiment.others, index, borrowed)
