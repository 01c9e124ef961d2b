"""The first wrong value of a stream, and the experiments that can be made on the caches behind it."""

from collections.abc import Collection, Mapping
from copy import copy
from functools import cached_property

import numpy as np

from portamento.model import PLAIN, Arrays, Overrides
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import numeric, size_of
from portamento.verification.layers import Comparison, Failure
from portamento.verification.layout import best_layout
from portamento.verification.recording import tapped
from portamento.verification.streaming.step import STATE, Carry, Chunk, as_returned
from portamento.verification.streaming.stream import StreamedPort
from portamento.verification.tolerance import unmasked
from portamento.verification.verdict import Compared

_GONE = 0.01  # of the error, if a correction leaves more than the tolerance


def _errors(failure: Failure, row: Compared, found: Array) -> Array | None:
    """In the port's layout."""
    wanted = failure.reference.values[row.name].read()
    layout = best_layout(found, wanted)
    if layout is None:
        return None
    wanted, given = (numeric(one).astype(float) for one in unmasked(wanted, layout.apply(found)))
    return layout.undo(np.nan_to_num(np.abs(wanted - given), nan=np.inf), found.shape)


def first_wrong_chunk(port: StreamedPort, failure: Failure, row: Compared) -> int | None:
    seam, cutting = port.joining.seams.get(row.port_name), port.step.cutting
    if seam is None or row.port_name not in failure.port.values or row.name not in failure.reference.values:
        return None
    chunks = cutting.chunks(cutting.steps(failure.port.case.inputs))
    errors = _errors(failure, row, failure.port.values[row.port_name].read())
    if seam.last:
        return chunks - 1
    if errors is None or not errors.size:
        return None
    by_frame = np.moveaxis(errors, seam.axis, 0).reshape(errors.shape[seam.axis], -1).max(axis=1)
    # It may have failed by its root mean square alone.
    frame = int(np.argmax(by_frame > min(row.tolerance, by_frame.max() / 2)))
    trim = port.joining.trims.get(row.port_name)
    after = len(by_frame) - 1 - frame + (0 if trim is None else trim.tail)
    # Counted from the end, since a first chunk may give fewer frames.
    frames = port.stream.alignment.frames.get(row.port_name, seam.frames(errors.shape) // chunks or 1)
    return max(chunks - 1 - after // frames, 0)


class Experiments:
    def __init__(self, comparison: Comparison, port: StreamedPort, failure: Failure, row: Compared) -> None:
        """`row` is the first wrong layer or output."""
        self._runner, self.port, self._failure, self.row = comparison.port, port, failure, row
        self._inputs = failure.reference.case.inputs
        rows = [one for one in failure.rows if not one.port_name.startswith(STATE)]
        self.before = [one.port_name for one in rows[: rows.index(row)] if one.passed]
        """The port's layers that are right, and finish before the wrong one."""
        self.after = [one.port_name for one in rows[rows.index(row) + 1 :]]

    def values(
        self, names: Collection[str], carry: Carry, overrides: Overrides = PLAIN, hearing: Collection[str] = ()
    ) -> Arrays:
        with self.port.carrying(carry, hearing):
            return tapped(self._runner, self._inputs, set(names), overrides)

    def chunks(
        self, carry: Carry = as_returned, overrides: Overrides = PLAIN, hearing: Collection[str] = ()
    ) -> list[Chunk]:
        """Of a run in which `carry` chooses the states."""
        seen = []

        def keep(chunk: Chunk) -> Arrays:
            seen.append(chunk)
            return carry(chunk)

        self.values((), keep, overrides, hearing)
        return seen

    @cached_property
    def plain(self) -> list[Chunk]:
        return self.chunks()

    @cached_property
    def caches(self) -> list[str]:
        """Those of floats. A counter can't be given noise."""
        returned = self.plain[0].returned if len(self.plain) > 1 else {}
        return [name for name, values in returned.items() if is_float(values.dtype)]

    def mends(self, carry: Carry, hearing: Collection[str] = ()) -> bool:
        """Whether the wrong layer is right on every chunk, once states are carried in this way."""
        name = self.row.port_name
        found = self.values({name}, carry, hearing=hearing).get(name)
        errors = None if found is None else _errors(self._failure, self.row, found)
        if errors is None or not errors.size:
            return False
        return bool(errors.max() <= min(self.row.error / 2, max(self.row.tolerance, _GONE * self.row.error)))

    def with_noise(self, where: Mapping[str, Array | bool]) -> Carry:
        """Noise is added to these places of each cache, anew after every chunk."""

        def carry(chunk: Chunk) -> Arrays:
            states = dict(chunk.returned)
            random = np.random.default_rng(chunk.index)
            for name, places in where.items():
                # It is positive, as a running power has to be.
                noise = random.uniform(0.5, 1, states[name].shape) * (size_of(self.plain[-1].returned[name]).rms or 1)
                states[name] = np.where(places, states[name] + noise, states[name]).astype(states[name].dtype)
            return states

        return carry

    @cached_property
    def _unmoved(self) -> Arrays:
        return self.values([*self.before, self.row.port_name, *self.after], as_returned)

    def moved_by(self, carry: Carry) -> list[str]:
        """The compared values that come out otherwise, in order. All of them, if the port raises."""
        found = self.values(self._unmoved, carry)
        same = (name for name in found if np.array_equal(found[name], self._unmoved[name], equal_nan=True))
        return sorted(self._unmoved.keys() - set(same), key=list(self._unmoved).index)

    def follows_the_input(self, cache: str) -> bool:
        """A count of chunks doesn't."""
        other = copy(self)
        other._inputs = {name: np.roll(values, 1) for name, values in self._inputs.items()}
        chunks = other.chunks()
        return bool(chunks) and not np.array_equal(chunks[-1].returned[cache], self.plain[-1].returned[cache])

    def is_read_first_here(self, cache: str, places: Array | bool) -> bool:
        moved = self.moved_by(self.with_noise({cache: places}))
        return self.row.port_name in moved and not set(moved) & set(self.before)
