"""Whether the other side of a question about values matters, and inputs that may reach it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from portamento.backends.paths import Path, PathChange, Site, ValueRead
from portamento.backends.torch.export.hearing.runs import Hearing
from portamento.model import Arrays
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float

_GAINS = (0.3, 3.0, 0.03, 30.0, 1e-3, 1e3, 1e-6, 0.0, 32768.0)
_FAR = 1e9
_DEEPEST = 3  # conditions that are joined by `and`


def questions_in(path: Path, signals: Collection[str]) -> list[ValueRead]:
    """The first time that each place in the code reads a value that depends on a signal."""
    asked = [one for one in path.readings if one.outcome is not None and not one.inputs.isdisjoint(signals)]
    return list({reading.site[1:]: reading for reading in asked[::-1]}.values())[::-1]


def other_sides(
    hearing: Hearing, inputs: Arrays, path: Path, question: ValueRead, signals: Collection[str]
) -> set[PathChange] | None:
    """What changes when the code is given other answers. None if it then does what can't be followed."""

    def changes(forced: Mapping[Site, Any]) -> set[PathChange] | None:
        other = hearing.run(inputs, path.room_for_another_way, forced)
        if other.end == "refused" or (other.end == "failed" and question.kind == "number"):
            return set()
        if other.end != "returned":
            return None
        found = {change for change in other.changes_from(path) if change.how != "other extent"}
        known = {reading.site[1:] for reading in path.readings} | {site[1:] for site in forced}
        further = [one for one in questions_in(other, signals) if one.site[1:] not in known]
        if found or not further or len(forced) == _DEEPEST:
            return found
        return _all_of([changes({**forced, one.site: lie}) for one in further for lie in _lies(one.outcome)])

    return _all_of([changes({question.site: lie}) for lie in _lies(question.outcome)])


def _all_of(found: list[set[PathChange] | None]) -> set[PathChange] | None:
    known = [changes for changes in found if changes is not None]
    return set().union(*known) if len(known) == len(found) else None


def _lies(outcome: Any) -> list[Any]:
    if isinstance(outcome, bool):
        return [not outcome]
    if isinstance(outcome, int):
        return sorted({0, outcome - 1, outcome + 1, 2 * outcome + 1} - {outcome, -1})
    if isinstance(outcome, float):
        return [0.0, -_FAR, _FAR]
    values = np.asarray(outcome)
    lies = [np.zeros_like(values), ~values if values.dtype == bool else values + 1]
    if values.dtype.kind == "f":
        lies.append(np.full_like(values, _FAR))
    return [lie.tolist() if isinstance(outcome, list) else lie for lie in lies]


def variants(inputs: Arrays, names: Collection[str], near: Collection[float]) -> Iterator[tuple[str, Arrays]]:
    """Other values for the inputs of these `names`, the mildest first.

    `near` is how far from flipping the comparisons of single numbers were.
    """
    floats = [name for name in inputs if name in names and is_float(inputs[name].dtype) and inputs[name].size]
    groups = [floats, *([name] for name in floats[:3] if len(floats) > 1)] if floats else []
    for number, group in enumerate(groups):
        which = "every signal" if number == 0 else f"input {group[0]}"
        changed = {name: dict(_other_signals(inputs[name])) for name in group}
        for words in changed[group[0]]:
            made = {name: np.array(changed[name][words], inputs[name].dtype) for name in group}
            yield f"{which if len(floats) > 1 else 'the signal'} {words}", inputs | made
    for name in (name for name in inputs if name in names and name not in floats and inputs[name].size):
        values = inputs[name]
        first = int(values.flat[0])
        wanted = {0, 1, first + 1, first // 2, 2 * first} | {
            first + sign * int(gap) for gap in near for sign in (1, -1)
        }
        most = 1 if values.dtype == bool else np.iinfo(values.dtype).max
        for value in sorted(one for one in wanted if 0 <= one <= most):
            yield f"input {name} as {value}", inputs | {name: np.full_like(values, value)}


def _other_signals(values: Array) -> Iterator[tuple[str, Array]]:
    noise = np.random.default_rng(0).standard_normal(values.shape)
    yield "as noise", np.asarray(noise * (values.std() or 1.0))
    for gain in _GAINS:
        yield f"times {gain:g}", np.asarray(values * gain + 0)
    yield "all positive", np.abs(values)
    yield "all negative", -np.abs(values) + 0
    yield "half silent", np.where(np.indices(values.shape).sum(0) * 2 < max(values.shape, default=0), 0, values)
