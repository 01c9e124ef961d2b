"""The lengths at which an exported program is the model.

Most of torch.export's guards only chose between two ways to the same result, and some stand for a branch that the
graph has lost. So the model and the graph are both run where each guard first fails.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from itertools import product

import numpy as np
import torch
from torch.export import ExportedProgram

from portamento.backends.export import BATCH, Exportable, FreeAxis, Stopped
from portamento.backends.torch.export.guards import Guard, guards_on, lengths_to_try, nearest_breach
from portamento.backends.torch.export.program import example_of, program_of
from portamento.backends.torch.export.rewriting import Rewrites
from portamento.backends.torch.noise import shared_noise
from portamento.backends.torch.runner import to_torch
from portamento.errors import raise_if_out_of_memory
from portamento.model import Arrays
from portamento.tensors import Array

Run = Callable[[Arrays], Sequence[Array]]

_FURTHEST = 8  # times the example's length; or, for a short example,
_CHEAP_LENGTH = 4096
_CHEAP_BATCH = 16
_ALIKE = 1e-3  # of an output's largest value. This tells one computation from another; the verifier judges rounding.


class BoundsOutcome(Enum):
    SAME = auto()
    MODEL_FAILS = auto()
    GRAPH_FAILS = auto()
    DIFFERENT = auto()
    TOO_LONG_TO_TRY = auto()


class LostBranch(Stopped):
    """`inputs` take the model down a branch that the graph lacks."""

    def __init__(self, guard: Guard, axis: FreeAxis, length: int, inputs: Arrays) -> None:
        where = f"with a batch of {length}" if axis.name == BATCH else f"at {length:,} {axis.name}"
        super().__init__(f"the model takes a branch {where} that the graph lacks", "", guard.file, guard.line)
        self.inputs = inputs


def _run_in_torch(module: Callable[..., Sequence[torch.Tensor]], inputs: Arrays) -> list[Array]:
    with torch.no_grad(), shared_noise(torch.device("cpu"), scripted=False):
        return [np.asarray(output) for output in module(*(to_torch(values.copy()) for values in inputs.values()))]


def _resized(inputs: Arrays, axis: FreeAxis, before: int, length: int) -> Arrays:
    resized = {}
    for name, values in inputs.items():
        if name in axis.places:
            values = np.take(values, np.arange(length), axis.places[name], mode="wrap")
        elif axis.name != BATCH and values.dtype.kind == "i" and values.size and values.max() == before:
            values = np.asarray(np.maximum(values * length // before, 1))  # each item's length
        resized[name] = values
    return resized


def _alike(wanted: Array, found: Array) -> bool:
    if wanted.shape != found.shape:
        return False
    wanted, found = wanted.astype(float), found.astype(float)
    scale = np.abs(wanted[np.abs(wanted) < 1e8]).max(initial=0)
    return bool(np.allclose(found, wanted, rtol=_ALIKE, atol=_ALIKE * scale, equal_nan=True))


def _tried(run: Run, inputs: Arrays) -> Sequence[Array] | None:
    try:
        return run(inputs)
    except Exception as error:  # a model may raise anything
        raise_if_out_of_memory(error)
        return None


@dataclass
class _Trials:
    exportable: Exportable
    axis: FreeAxis
    example: int
    run: Run
    outcomes: dict[int, BoundsOutcome] = field(default_factory=dict)

    def inputs(self, length: int) -> Arrays:
        name, at = next(iter(self.axis.places.items()))
        return _resized(self.exportable.inputs, self.axis, self.exportable.inputs[name].shape[at], length)

    def at(self, length: int) -> BoundsOutcome:
        if length not in self.outcomes:
            self.outcomes[length] = self._outcome(length)
        return self.outcomes[length]

    def _outcome(self, length: int) -> BoundsOutcome:
        if length > max(_FURTHEST * self.example, _CHEAP_BATCH if self.axis.name == BATCH else _CHEAP_LENGTH):
            return BoundsOutcome.TOO_LONG_TO_TRY
        inputs = self.inputs(length)
        wanted = _tried(partial(_run_in_torch, self.exportable.module), inputs)
        if wanted is None or any(np.isnan(values).any() for values in wanted):
            return BoundsOutcome.MODEL_FAILS
        found = _tried(self.run, inputs)
        if found is None:
            return BoundsOutcome.GRAPH_FAILS
        return BoundsOutcome.SAME if all(map(_alike, wanted, found)) else BoundsOutcome.DIFFERENT


def _period(guard: Guard, lengths: Sequence[int]) -> int | None:
    """If it holds for just the multiples of a number."""
    period = int(np.gcd.reduce([length for length in lengths if guard.holds(length)]))
    return period if period > 1 and all(guard.holds(one) == (one % period == 0) for one in lengths) else None


def _narrowed(axis: FreeAxis, guard: Guard, trials: _Trials, away: Sequence[int]) -> FreeAxis:
    """`away` are the lengths on one side of the example, from it outwards."""
    away = [length for length in away if axis.least <= length <= (axis.most or length)]
    breach = nearest_breach(guard, away, trials.axis.multiple)
    if breach is None or (outcome := trials.at(breach)) is BoundsOutcome.SAME:
        return axis
    step = trials.axis.multiple
    if (
        outcome is BoundsOutcome.MODEL_FAILS
        and (period := _period(guard, away))
        and period <= abs(away[-1] - away[0]) // 2
    ):
        return replace(axis, multiple=int(np.lcm(axis.multiple, period)))
    if breach > trials.example:
        if outcome is BoundsOutcome.TOO_LONG_TO_TRY:
            return replace(axis, most=breach - step)
        if outcome is BoundsOutcome.MODEL_FAILS:
            return axis if any(guard.holds(one) for one in away if one > breach) else replace(axis, most=breach - step)
        raise LostBranch(guard, axis, breach, trials.inputs(breach))
    if outcome is BoundsOutcome.MODEL_FAILS and any(guard.holds(one) for one in away if one < breach):
        return axis
    # Many models treat an input of a few frames apart. A graph that refuses those is still of use.
    few_frames = axis.name != BATCH and breach < trials.example // 2 and outcome is BoundsOutcome.GRAPH_FAILS
    if outcome is BoundsOutcome.MODEL_FAILS or few_frames:
        return replace(axis, least=breach + step)
    raise LostBranch(guard, axis, breach, trials.inputs(breach))


def _try_further(axis: FreeAxis, guard: Guard, trials: _Trials, away: Sequence[int]) -> None:
    """Two branches may meet at their border, and part beyond it."""
    beyond = [one for one in away if axis.least <= one <= (axis.most or one) and not guard.holds(one)]
    near = [one for one in beyond if one <= 2 * beyond[0]]
    if near and trials.at(length := near[len(near) // 2]) is BoundsOutcome.DIFFERENT:
        raise LostBranch(guard, axis, length, trials.inputs(length))


def _graph_of(program: ExportedProgram) -> Run:
    """The program without its checks on the inputs."""
    has_guards = "check_guards" in inspect.signature(program.module).parameters  # from torch 2.9
    module = program.module(check_guards=False) if has_guards else program.module()
    return partial(_run_in_torch, module.forward)  # and past the hook, which has the others


def right_within(program: ExportedProgram, exportable: Exportable, run: Run | None = None) -> tuple[FreeAxis, ...]:
    """The free axes, with the bounds that the program has. For `Written.axes`.

    Raises Stopped if it is wrong at a length that the model takes. `run` is the file that was made of the program.
    """
    if not exportable.axes:
        return ()
    run = run or _graph_of(program)
    traced = dict(zip(exportable.inputs, example_of(exportable), strict=True))
    axes = []
    for axis in exportable.axes:
        name, at = next(iter(axis.places.items()))
        trials = _Trials(exportable, axis, traced[name].shape[at], run)
        lengths = lengths_to_try(axis, trials.example)
        longer = [length for length in lengths if length >= trials.example]
        shorter = [length for length in reversed(lengths) if length <= trials.example]
        sides = list(product(guards_on(axis, program, exportable), (shorter, longer)))
        for guard, away in sides:
            axis = _narrowed(axis, guard, trials, away)
        for guard, away in sides:
            _try_further(axis, guard, trials, away)
        axes.append(axis)
    return tuple(axes)


def _allows(axis: FreeAxis, inputs: Arrays) -> bool:
    name, at = next(iter(axis.places.items()))
    length = inputs[name].shape[at]
    return axis.least <= length <= (axis.most or length)


def bounded_program(exportable: Exportable, rewrites: Rewrites | None = None) -> tuple[ExportedProgram, Exportable]:
    """`program_of`, and what it is the program of: the axes have its bounds, and the example may be another.

    A model that pads or trims only when it must is traced on a length at which it does. That graph serves for all.
    """
    program = program_of(exportable, rewrites)
    try:
        return program, replace(exportable, axes=right_within(program, exportable))
    except LostBranch as lost:
        other = replace(exportable, inputs=lost.inputs)
        program = program_of(other, rewrites)
        try:
            axes = right_within(program, other)
        except LostBranch:
            raise lost from None
        if not all(_allows(axis, exportable.inputs) for axis in axes):
            raise
        return program, replace(other, axes=axes)
