"""Record both models up to a wrong value, and follow that back to where they last agreed."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache

from portamento.model import CannotRun, Case, Overrides, Runner
from portamento.model.tape import MOST_TAPE_BYTES, Edits, Step, Tape
from portamento.tensors import Array
from portamento.tensors.dtypes import as_real, is_float
from portamento.verification.operations.branch import TapeBranch
from portamento.verification.operations.equals import ValuePool, close
from portamento.verification.operations.firsts import choose_firsts
from portamento.verification.recording import is_output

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
    reference: TapeBranch | None
    port: TapeBranch | None
    """None where the model's operations can't be recorded."""
    share: float
    """Of their size, by which equal values may differ."""
    one_framework: bool

    @property
    def compared(self) -> bool:
        return bool(self.reference and self.port)

    def first_steps(self) -> tuple[Step | None, Step | None]:
        reference, port = (
            None if branch is None or branch.first is None else branch.steps[branch.first]
            for branch in (self.reference, self.port)
        )
        return reference, port

    def edited(self, on_port: bool, edits: Edits) -> "Parting":
        """Where the two part once one of them has these edits."""
        assert self.reference and self.port
        reference, port = (
            TapeBranch(branch.tape.edited(edits) if changes else branch.tape, branch.end, branch.excused)
            for branch, changes in ((self.reference, not on_port), (self.port, on_port))
        )
        return _matched(replace(self, reference=reference, port=port))


def find_parting(reference: Wrong, port: Wrong, case: Case, share: float) -> Parting:
    one_framework = reference.runner.framework == port.runner.framework
    for _ in range(_MOST_OPENINGS):
        parting = _matched(Parting(_branch(reference, case), _branch(port, case), share, one_framework))
        # A layer agrees by its first result, and another of its results may not.
        opened = [_sealed_among_the_unequal(branch) for branch in (parting.reference, parting.port) if branch]
        if not any(opened):
            break
        reference = replace(reference, agreed=set(reference.agreed) - opened[0])
        port = replace(port, agreed=set(port.agreed) - opened[1])
    return parting


def _matched(parting: Parting) -> Parting:
    reference, port = parting.reference, parting.port
    if not (reference and port):
        return _one_sided(parting)
    _follow_back(reference, ValuePool(port.tape.values, parting.share))
    _follow_back(port, ValuePool(reference.tape.values, parting.share))
    choose_firsts(reference, port, parting.one_framework, parting.share)
    return parting


def _branch(wrong: Wrong, case: Case) -> TapeBranch | None:
    if wrong.values.nbytes > _LARGEST_VALUE:
        return None
    overrides = Overrides(earlier=case.earlier, until=None if is_output(wrong.layer) else wrong.layer)
    try:
        tape = wrong.runner.tape(case.inputs, {*wrong.agreed, *wrong.healed}, overrides)
    except CannotRun:
        return None
    end = _key_of(wrong.values, tape)
    healed = (step for step in tape.steps if step.sealed and step.layer in wrong.healed)
    return None if end is None else TapeBranch(tape, end, {key for step in healed for key in step.writes})


def _key_of(values: Array, tape: Tape) -> int | None:
    alike = (key for key in reversed(tape.values) if as_real(tape.values[key]).size == values.size)
    return next(
        (key for key in alike if close(values, as_real(tape.values[key]).reshape(values.shape), _SAME_RUN)), None
    )


def _one_sided(parting: Parting) -> Parting:
    """With nothing to match against, all that follows the agreed layers may be wrong."""
    for branch in filter(None, (parting.reference, parting.port)):
        branch.has_equal = branch.is_given
        branch.unequal = branch.upstream([branch.end], branch.is_made)
    return parting


def _follow_back(branch: TapeBranch, other: ValuePool) -> None:
    magnified = {step.reads[0] for step in branch.steps if step.reads and step.operation.name.lower() in _MAGNIFYING}

    @cache
    def has_equal(key: int) -> bool:
        values = branch.value(key)
        return values is None or key in branch.excused or other.has(values, in_the_small_too=key in magnified)

    def unequal(key: int) -> bool:
        bookkeeping = _is_bookkeeping(branch, key) and not _is_bookkeeping(branch, branch.end)
        return not bookkeeping and not has_equal(key)

    branch.has_equal = has_equal
    branch.unequal = branch.upstream([branch.end], unequal)


def _is_bookkeeping(branch: TapeBranch, key: int) -> bool:
    """A graph has nodes for the numbers and shapes that code works out in Python."""
    values = branch.value(key)
    if values is None or key not in branch.makers or branch.steps[branch.makers[key]].operation.line is not None:
        return False
    return values.size <= (1 if is_float(values.dtype) else _MOST_AXES)


def _sealed_among_the_unequal(branch: TapeBranch) -> set[str]:
    return {branch.steps[index].layer for index in branch.unequal if branch.steps[index].sealed}
