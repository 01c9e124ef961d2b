"""Record both models up to a wrong value, and follow that back to where they last agreed."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from portamento.model import CannotRun, Case, Overrides, Runner
from portamento.model.findings import Operation, Operations
from portamento.model.tape import MOST_TAPE_BYTES, Step, Tape
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.verification.operations.branch import MOVES, Branch
from portamento.verification.operations.equals import Pool, close
from portamento.verification.recording import as_real, is_output, is_within

_LARGEST_VALUE = MOST_TAPE_BYTES // 16
_MOST_AXES = 8  # a graph's integers up to this many are the arithmetic of shapes
_MOST_OPENINGS = 3
_MAGNIFYING = ("log", "log10", "log2", "rsqrt", "reciprocal")
"""The smallest of their inputs count as much as the largest."""
_SAME_RUN = 1e-5  # an output comes from the optimised graph, and a tape from the plain one


@dataclass(frozen=True)
class Wrong:
    """One model's side of a difference."""

    runner: Runner
    layer: str
    values: Array
    agreed: Collection[str]
    healed: Collection[str] = ()
    """Layers that are right, although the other model has no equal of their values."""


@dataclass(frozen=True)
class Parting:
    reference: Branch | None
    port: Branch | None
    """None where the model's operations can't be recorded."""
    share: float
    """Of their size, by which equal values may differ."""

    @property
    def compared(self) -> bool:
        return bool(self.reference and self.port)

    def first_steps(self) -> tuple[Step | None, Step | None]:
        reference, port = (
            None if branch is None or branch.first is None else branch.steps[branch.first]
            for branch in (self.reference, self.port)
        )
        return reference, port

    def operations(self, culprit: tuple[str, str]) -> Operations | None:
        """`culprit` is the layer at fault, as each model names it."""
        reference, port = self.first_steps()
        if reference and port and reference.operation.name == port.operation.name:
            return _told_apart(reference, port)
        if reference is None and port is None:
            return None
        return Operations(_as_called(self.reference, culprit[0]), _as_called(self.port, culprit[1]))


def _as_called(branch: Branch | None, culprit: str) -> Operation | None:
    """The first step of a layer that shouldn't have been called there is shown at the line that calls that layer."""
    if branch is None or branch.first is None:
        return None
    step = branch.steps[branch.first]
    earlier = (index for index in range(branch.first) if branch.varies(index) and branch.name(index) not in MOVES)
    computed = [branch.steps[index].layer for index in earlier]
    for layer, place in branch.tape.calls.items():
        inside_the_culprit = layer != culprit and is_within(layer, culprit)
        if inside_the_culprit and is_within(step.layer, layer) and not any(is_within(one, layer) for one in computed):
            return _moved(step.operation, *place)
    return step.operation


def _told_apart(reference: Step, port: Step) -> Operations:
    """In a function that both models call, it is the calls that differ."""
    stacks = ([(step.operation.file, step.operation.line), *step.callers] for step in (reference, port))
    differing = [pair for pair in zip(*stacks, strict=False) if pair[0] != pair[1]]
    places = next((pair for pair in differing if pair[0][0] != pair[1][0]), next(iter(differing), None))
    if places is None:
        return Operations(reference.operation, port.operation)
    reference_place, port_place = places
    return Operations(_moved(reference.operation, *reference_place), _moved(port.operation, *port_place))


def _moved(operation: Operation, file: str, line: int | None) -> Operation:
    return replace(operation, file=file, line=line)


def find_parting(reference: Wrong, port: Wrong, case: Case, share: float) -> Parting:
    for _ in range(_MOST_OPENINGS):
        parting = Parting(_branch(reference, case), _branch(port, case), share)
        if not (parting.reference and parting.port):
            return _one_sided(parting)
        _follow_back(parting.reference, Pool(parting.port.tape, share), reference.healed)
        _follow_back(parting.port, Pool(parting.reference.tape, share), port.healed)
        # A layer agrees by its first result, and another of its results may not.
        opened = [_sealed_among_the_unequal(branch) for branch in (parting.reference, parting.port)]
        if not any(opened):
            break
        reference = replace(reference, agreed=set(reference.agreed) - opened[0])
        port = replace(port, agreed=set(port.agreed) - opened[1])
    assert parting.reference and parting.port
    _choose_firsts(parting.reference, parting.port, reference.runner.framework == port.runner.framework, share)
    return parting


def _branch(wrong: Wrong, case: Case) -> Branch | None:
    if wrong.values.nbytes > _LARGEST_VALUE:
        return None
    overrides = Overrides(earlier=case.earlier, until=None if is_output(wrong.layer) else wrong.layer)
    try:
        tape = wrong.runner.tape(case.inputs, {*wrong.agreed, *wrong.healed}, overrides)
    except CannotRun:
        return None
    end = _key_of(wrong.values, tape)
    return None if end is None else Branch(tape, end)


def _key_of(values: Array, tape: Tape) -> int | None:
    alike = (key for key in reversed(tape.values) if as_real(tape.values[key]).size == values.size)
    return next(
        (key for key in alike if close(values, as_real(tape.values[key]).reshape(values.shape), _SAME_RUN)), None
    )


def _one_sided(parting: Parting) -> Parting:
    """With nothing to match against, all that follows the agreed layers may be wrong."""
    for branch in filter(None, (parting.reference, parting.port)):
        branch.has_equal = partial(_is_given, branch)
        branch.unequal = branch.upstream([branch.end], partial(_is_made, branch))
    return parting


def _is_given(branch: Branch, key: int) -> bool:
    return key not in branch.makers or branch.steps[branch.makers[key]].sealed


def _is_made(branch: Branch, key: int) -> bool:
    return not _is_given(branch, key)


def _follow_back(branch: Branch, other: Pool, healed: Collection[str]) -> None:
    excused = {key for step in branch.steps if step.sealed and step.layer in healed for key in step.writes}
    magnified = {step.reads[0] for step in branch.steps if step.reads and step.operation.name.lower() in _MAGNIFYING}

    @cache
    def has_equal(key: int) -> bool:
        values = branch.value(key)
        return values is None or key in excused or other.has(values, in_the_small_too=key in magnified)

    def unequal(key: int) -> bool:
        bookkeeping = _is_bookkeeping(branch, key) and not _is_bookkeeping(branch, branch.end)
        return not bookkeeping and not has_equal(key)

    branch.has_equal = has_equal
    branch.unequal = branch.upstream([branch.end], unequal)


def _is_bookkeeping(branch: Branch, key: int) -> bool:
    """A graph has nodes for the numbers and shapes that code works out in Python."""
    values = branch.value(key)
    if values is None or key not in branch.makers or branch.steps[branch.makers[key]].operation.line is not None:
        return False
    return values.size <= (1 if is_float(values.dtype) else _MOST_AXES)


def _sealed_among_the_unequal(branch: Branch) -> set[str]:
    return {branch.steps[index].layer for index in branch.unequal if branch.steps[index].sealed}


def _choose_firsts(reference: Branch, port: Branch, one_framework: bool, share: float) -> None:
    telling = [[index for index in branch.unequal if not _is_blank(branch, index)] for branch in (reference, port)]
    tables = [
        [index for index in steps if not branch.varies(index)]
        for branch, steps in zip((reference, port), telling, strict=True)
    ]
    for branch, steps, own_tables in zip((reference, port), telling, tables, strict=True):
        # An exporter builds masks and tables that the other side has inside one operation.
        if not one_framework and not all(tables):
            steps = [index for index in steps if index not in own_tables] or steps
        branch.first = next(iter(steps or branch.unequal), None)
    if one_framework:
        _back_through_layouts(reference, port, share)


def _is_blank(branch: Branch, index: int) -> bool:
    """Zeros or ones, made to be filled in."""
    values = branch.result(index)
    from_nothing = not branch.varies(index)
    return from_nothing and values is not None and values.size > 1 and bool(np.all(values == values.flat[0]))


def _back_through_layouts(reference: Branch, port: Branch, share: float) -> None:
    """The same call gives two results only if its arguments were laid out in two ways, so go to where they were."""
    while reference.first is not None and port.first is not None:
        a, b = reference.steps[reference.first], port.steps[port.first]
        if a.operation.name != b.operation.name or len(a.reads) != len(b.reads):
            return
        for key, other in zip(a.reads, b.reads, strict=True):
            values, other_values = reference.value(key), port.value(other)
            if values is not None and other_values is not None and not close(values, other_values, share):
                break
        else:
            return
        earlier = _only_rearranges(reference, key, port, share), _only_rearranges(port, other, reference, share)
        if earlier == (None, None):
            return
        reference.first = reference.first if earlier[0] is None else earlier[0]
        port.first = port.first if earlier[1] is None else earlier[1]


def _only_rearranges(branch: Branch, key: int, other: Branch, share: float) -> int | None:
    """The step that made this value, if the other model has it only in another layout."""
    values = branch.value(key)
    if values is None or _is_given(branch, key):
        return None
    return None if any(close(values, one, share) for one in other.tape.values.values()) else branch.makers[key]
