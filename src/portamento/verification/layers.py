"""Run both models on every case, and hold each pair of layers to its tolerance."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from portamento import progress
from portamento.errors import PortamentoError
from portamento.model import Runner
from portamento.model import Case
from portamento.verification.cases import valid_part
from portamento.verification.layout import best_layout
from portamento.verification.pairing import Pair, kind_of, pair_layers
from portamento.verification.recording import OUTPUT, Spool, outputs_of
from portamento.verification.runs import Run, has_items, run_case
from portamento.tensors.size import Size, gap
from portamento.verification.tolerance import MULTIPLE, Tolerance
from portamento.verification.verdict import Compared, Unpaired
from portamento.speech.ctc import log_softmax
from portamento.tensors import Array

_NEARLY = 1e-3  # two layers of one kind that are this close are the same layer, slightly wrong


def judge(pair: Pair, case: str, ours: Array, theirs: Array, noise: Size) -> Compared:
    """`theirs` is already laid out as `ours`, if it can be."""
    tolerance = Tolerance.of(ours, noise, output=pair.reference.startswith(OUTPUT))
    error, problem = Size(math.inf, math.inf), ""
    if theirs.shape != ours.shape:
        problem = f"the port's shape is {theirs.shape}, not {ours.shape}"
    elif not (error := gap(ours, theirs)).finite:
        problem = f"NaN or infinity in the {'port' if tolerance.scale.finite else 'reference'}"
    elif not ours.size and pair.reference.startswith(OUTPUT):
        problem = "the output is empty, so nothing was compared"
    return Compared(
        name=pair.reference,
        port_name=pair.port,
        paired_by=pair.by,
        case=case,
        shape=ours.shape,
        error=error.peak,
        noise=tolerance.noise.peak,
        tolerance=tolerance.noise.peak * MULTIPLE,
        times_noise=tolerance.times_noise(error),
        relative=tolerance.relative(error),
        passed=tolerance.allows(error) and not problem,
        problem=problem,
    )


def _absent(pair: Pair, case: str, problem: str) -> Compared:
    return Compared(pair.reference, pair.port, pair.by, case, (), math.inf, 0, 0, math.inf, math.inf, False, problem)


@dataclass
class Failure:
    """The first case on which the port was wrong."""

    ours: Run
    theirs: Run
    rows: list[Compared]
    after_passes: bool
    """Other cases had passed before it."""

    @property
    def first(self) -> Compared:
        return next(row for row in self.rows if not row.passed)


@dataclass
class Comparison:
    reference: Runner
    port: Runner
    spool: Spool
    given_pairs: Mapping[str, str | None] = field(default_factory=dict)
    ours: dict[str, Run] = field(default_factory=dict)
    theirs: dict[str, Run] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)
    worst: dict[str, Compared] = field(default_factory=dict)
    failure: Failure | None = None
    padding: Literal["padded", "alone"] | None = None
    notes: list[str] = field(default_factory=list)
    _turned: set[str] = field(default_factory=set)

    def run(self, cases: list[Case]) -> None:
        """Stops at the first case that fails."""
        with progress.task("Running both models", len(cases)) as advance:
            for case in cases:
                self._run_case(case)
                advance(1)
                if self.failure:
                    return
        if not self.theirs:
            raise PortamentoError("the two models could not be run on any one input", *self.notes)
        if self._turned:
            self._square_outputs()

    def _run_case(self, case: Case) -> None:
        alone = [self.ours[name] for name in case.items if name in self.ours]
        declined = self.reference.declines(case.inputs)
        if len(alone) < len(case.items) or (declined and not alone):
            self.notes.append(f"Not run on {case.name}: the reference can't be, as {declined or 'its items were not'}.")
            return
        ours = Run(case, error=declined) if declined else run_case(self.reference, case, self.spool, self.ours)
        if ours.error and not (alone and self.pairs):
            if case.derived:
                self.notes.append(f"Not run on {case.name}: the reference raised {ours.error}")
                return
            raise PortamentoError(
                f"the reference can't be run on {case.name}: {ours.error}",
                "Check the inputs' shapes, dtypes and order, and that they are long enough for one frame.",
            )
        self.ours[case.name] = ours
        if declined := self.port.declines(case.inputs):
            self.notes.append(f"Not run on {case.name}: the port can't be, as {declined}.")
            return
        theirs = run_case(self.port, case, self.spool, None)
        if theirs.error and not self.theirs:
            raise PortamentoError(
                f"the port can't be run on {case.name}: {theirs.error}",
                "It has to take the same inputs as the reference.",
            )
        if theirs.error:
            unreached = next((pair for pair in self.pairs if pair.port not in theirs.values), self.pairs[-1])
            rows = [_absent(unreached, case.name, f"the port raised {theirs.error}")]
        else:
            if not self.pairs:
                first = alone[0] if ours.error else ours
                self.pairs = pair_layers(
                    self.reference, first.values, first.noise, self.port, theirs.values, self.given_pairs
                )
            rows = self._padded_rows(ours, theirs, alone) if alone else self._rows(ours, theirs, [], False)
        for row in rows:
            known = self.worst.get(row.name)
            if known is None or not row.passed or row.times_noise > known.times_noise:
                self.worst[row.name] = row
        if not all(row.passed for row in rows):
            self.failure = Failure(ours, theirs, rows, bool(self.theirs))
        if rows:
            self.theirs[case.name] = theirs

    def _padded_rows(self, ours: Run, theirs: Run, alone: list[Run]) -> list[Compared]:
        """The port may match the reference either padded as it is, or run on each item alone."""
        padded = [] if ours.error else self._rows(ours, theirs, alone, False)
        if padded and all(row.passed for row in padded):
            self.padding = "padded"
            return padded
        apart = self._rows(ours, theirs, alone, True)
        # A loss has no value for an item alone, so it is excused only where the layers before it differed too.
        first_wrong = next((row.name for row in padded if not row.passed), None)
        layers_differ = first_wrong is None or any(row.name == first_wrong for row in apart)
        if not layers_differ:
            return padded
        if all(row.passed for row in apart) and any(row.name.startswith(OUTPUT) for row in apart):
            self.padding = "alone"
            return apart
        if self.port.padding_caveat and (ours.error or not self.reference.padding_caveat):
            self.notes.append(f"A padded batch differs from its clips run alone: {self.port.padding_caveat}.")
            return []
        if ours.error:
            return apart
        # Report the reading under which the port stays right for longer.
        return max(padded, apart, key=lambda rows: next((n for n, row in enumerate(rows) if not row.passed), -1))

    def _rows(self, ours: Run, theirs: Run, alone: list[Run], apart: bool) -> list[Compared]:
        rows = {}
        for pair in self.pairs:
            if pair.reference not in (alone[0] if ours.error else ours).values:
                continue
            if pair.port not in theirs.values:
                if pair.reference.startswith(OUTPUT):
                    rows[pair] = _absent(pair, ours.case.name, "the port didn't return it")
            elif arrays := self.arrays(pair, ours, theirs, alone, apart):
                noise = ours.noise.get(pair.reference, Size())
                for item in alone if apart else ():
                    noise |= item.noise.get(pair.reference, Size())
                rows[pair] = judge(pair, ours.case.name, *arrays, noise)
        return [row for pair, row in rows.items() if row.passed or not self._excused(pair, rows)]

    def arrays(
        self, pair: Pair, ours: Run, theirs: Run, alone: list[Run], apart: bool
    ) -> tuple[Array, Array] | None:
        """The two sides in one layout, without padded frames. None where padding can't be told from signal."""
        name, found = pair.reference, theirs.values[pair.port].read()
        first = alone[0] if ours.error else ours
        main = name.startswith(OUTPUT) and name == outputs_of(first.values)[0]
        # Scores and log-probabilities are the same model, so the side that has only scores is brought level.
        behind = self.port.log_probabilities - self.reference.log_probabilities if main else 0

        def read(take: Run) -> Array:
            return log_softmax(take.values[name].read()) if behind > 0 else take.values[name].read()

        if ours.error:  # the reference takes no padded batch, so the port's layout has to be guessed
            shapes = [item.values[name].shape for item in alone]
            frame = np.zeros((len(alone), *np.max(shapes, axis=0)[1:]), found.dtype)
            frame[0][tuple(map(slice, shapes[0][1:]))] = read(alone[0])[0]
        else:
            frame = read(ours)
        layout = best_layout(found, frame)
        if layout is None:
            return frame, found
        if name.startswith(OUTPUT) and layout.reorders and found.shape == frame.shape and not alone:
            self._turned.add(name)
        found = log_softmax(layout.apply(found)) if behind < 0 else layout.apply(found)
        if not alone:
            return frame, found
        if not ours.error and not has_items(name, ours, alone):
            whole = all(name in item.values and item.values[name].shape == frame.shape for item in alone)
            return (frame, found) if (whole or name.startswith(OUTPUT)) and not apart else None
        parts = [valid_part(frame.shape, item.values[name].shape, n, len(alone)) for n, item in enumerate(alone)]
        wanted = [read(item) if apart else frame[part] for item, part in zip(alone, parts, strict=True)]
        return np.concatenate(wanted, axis=None), np.concatenate([found[part] for part in parts], axis=None)

    def _excused(self, pair: Pair, rows: Mapping[Pair, Compared]) -> bool:
        """Two layers that differ inside a block that agrees were never the same thing."""
        a, b = self.reference.layer(pair.reference), self.port.layer(pair.port)
        alike = a.leaf and b.leaf and kind_of(a.kind) == kind_of(b.kind) != "identity"
        if pair.firm or (alike and rows[pair].relative < _NEARLY) or "NaN" in rows[pair].problem:
            return False
        path, _, call = pair.reference.partition("#")
        around = [row for p, row in rows.items() if path.startswith(p.reference + ".") and not call]
        ends = [row for row in rows.values() if row.name.startswith(OUTPUT)]
        return any(row.passed for row in around) or all(row.passed for row in ends)

    def _square_outputs(self) -> None:
        """A square output that is transposed is wrong, unless another length showed it to be the port's layout."""
        for pair in self.pairs:
            takes = [(self.ours[name], take) for name, take in self.theirs.items() if not take.case.items]
            if pair.reference in self._turned and all(
                a.values[pair.reference].shape == b.values[pair.port].shape for a, b in takes
            ):
                ours, theirs = takes[0]
                arrays = ours.values[pair.reference].read(), theirs.values[pair.port].read()
                row = self.worst[pair.reference] = judge(
                    pair, ours.case.name, *arrays, ours.noise.get(pair.reference, Size())
                )
                if not row.passed:
                    self.failure = self.failure or Failure(ours, theirs, [row], False)

    def layers(self) -> list[Compared]:
        return [self.worst[pair.reference] for pair in self.pairs if pair.reference in self.worst]

    def unpaired(self) -> Unpaired:
        name, theirs = next(iter(self.theirs.items()))
        compared = {row.port_name for row in self.worst.values()}
        return Unpaired(
            [layer for layer in self.ours[name].values if layer not in self.worst],
            [layer for layer in theirs.values if layer not in compared],
        )
