"""Run a program again and again with some of it in a lower precision, each time from where the change begins."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from portamento.backends.coreml.halving import half_name
from portamento.backends.coreml.mil.machine import Machine
from portamento.backends.coreml.runner import MilRunner
from portamento.formats.coreml.constants import constants_of
from portamento.formats.coreml.program import Program
from portamento.model import PLAIN, Arrays, CannotRun, Overrides
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float

_KEPT_BYTES = 256 * 2**20  # for each feed
_QUIET = (0.0, 1e-3)  # times the level


class Trials:
    def __init__(self, runner: MilRunner, feeds: Sequence[Arrays], starts: Iterable[int]) -> None:
        """`starts` are places in the program from which a run may begin."""
        self._machine = runner.machine
        self._feeds = [runner.entered(feed) for feed in feeds]
        self.peaks: dict[str, float] = {}
        """The largest finite size that each float variable reached."""
        # Noise depends on the draws that came before, so a program that draws some is always run whole.
        wanted = set() if runner.program.drawn() else set(starts)
        self._alive: list[dict[int, Arrays]] = []
        self.exact = [self._first_run(feed, wanted) for feed in self._feeds]

    def _first_run(self, feed: Arrays, starts: Collection[int]) -> list[Array]:
        values, alive, room = dict(feed), {0: feed}, _KEPT_BYTES
        self._note_peaks(values, feed)
        for index, operation in self._machine.run(values, PLAIN, {}):
            self._note_peaks(values, (output.name for output in operation.outputs))
            if index + 1 in starts and room > 0:
                alive[index + 1] = dict(values)
                room -= sum(one.nbytes for one in values.values())
        self._alive.append(alive)
        return _outputs(self._machine, values)

    def _note_peaks(self, values: Arrays, names: Iterable[str]) -> None:
        for name in (name for name in names if is_float(values[name].dtype)):
            peak = np.abs(values[name]).max(initial=0, where=np.isfinite(values[name]))
            self.peaks[name] = max(self.peaks.get(name, 0), float(peak))

    def run(self, start: int, program: Program | None = None, overrides: Overrides = PLAIN) -> list[list[Array]]:
        """Each feed's outputs. Before `start`, `program` has the same steps as the original."""
        machine = _machine_of(program) if program else self._machine
        found = []
        for alive, exact in zip(self._alive, self.exact, strict=True):
            place = max(place for place in alive if place <= start)
            values = dict(alive[place])
            try:
                for _ in machine.run(values, overrides, {}, place):
                    pass
                found.append(_outputs(machine, values))
            except CannotRun:  # a rounded value became a length or an index
                found.append([np.empty(0, one.dtype) for one in exact])
        return found

    def ruining_quiet_inputs(self, program: Program, wide: Collection[str]) -> set[str]:
        """Float16 has nothing below 6e-8, and a division or a log may need it.

        Gives the nearest operations in float16 to the first value that this makes infinite, by their original names.
        """
        for level in _QUIET:
            feed = {
                name: one * level if is_float(one.dtype) and one.size > 1 else one
                for name, one in self._feeds[0].items()
            }
            exact = _not_finite(self._machine, feed)
            if not exact.keys().isdisjoint(program.outputs):
                continue
            found = _not_finite(_machine_of(program), feed)
            if found.keys().isdisjoint(program.outputs):
                continue
            originals = {half_name(step.name): step.name for step in self._machine.steps}
            first = next(name for one in found if (name := originals.get(one, one)) not in exact)
            return self._nearest_in_half(first, wide)
        return set()

    def _nearest_in_half(self, name: str, wide: Collection[str]) -> set[str]:
        makers = {output.name: step for step in self._machine.steps for output in step.outputs}
        steps = {makers[name]} if name in makers else set()
        while steps and all(step.name in wide for step in steps):
            steps = {makers[read] for step in steps for read in step.reads() if read in makers}
        return {step.name for step in steps}.difference(wide)


def _machine_of(program: Program) -> Machine:
    return Machine(program, constants_of(program), "the program")


def _outputs(machine: Machine, values: Arrays) -> list[Array]:
    return [values[name] if name in values else machine.constant(name, PLAIN) for name in machine.program.outputs]


def _not_finite(machine: Machine, feed: Arrays) -> dict[str, None]:
    """The variables that hold NaN or infinity, in the order that they are made. If the run stops, so do its outputs."""
    values, found = dict(feed), dict[str, None]()
    try:
        for _, operation in machine.run(values, PLAIN, {}):
            made = (output.name for output in operation.outputs if output.dtype.startswith("fp"))
            found |= {name: None for name in made if not np.isfinite(values[name]).all()}
    except CannotRun:
        found |= dict.fromkeys(machine.program.outputs)
    return found
