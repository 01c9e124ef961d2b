"""From both models' runs on one case to a row for each pair of layers, held to its tolerance."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from portamento.errors import PortamentoError
from portamento.model import CannotRun, Runner
from portamento.tensors.dtypes import FLOAT64
from portamento.tensors.size import Size
from portamento.verification.aligning import Meeting
from portamento.verification.fused_pairs import reconsidered
from portamento.verification.healing import NEARLY, Healing
from portamento.verification.judging import judge, rounding_noise, unmeasured
from portamento.verification.noise import Noise
from portamento.verification.outputs import ABSENT, Lists, pair_outputs
from portamento.verification.pairing import Pair, pair_layers
from portamento.verification.recording import OUTPUT, is_output, main_output, outputs_of, record
from portamento.verification.runs import Replay, Run, measure_further
from portamento.verification.spool import Spool
from portamento.verification.tolerance import LOOSEST_OUTPUT, SUSPICIOUS
from portamento.verification.verdict import Compared

MISSING = "the port didn't return it"
_NOISIER = "The port's own float32 rounding is above the reference's, so its layers were compared in float64."

LeftoverRounding = Callable[[Run], Noise]
"""How far the rounding that could not be taken out of a model moves each value of a run."""


def misses(rows: list[Compared], run: Run) -> list[Compared]:
    """A run that stopped early has the outputs of another, which were judged there."""
    return [row for row in rows if not row.passed and not (run.until and is_output(row.name))]


@dataclass
class Rows:
    reference: Runner
    port: Runner
    spool: Spool
    given_pairs: Mapping[str, str | None] = field(default_factory=dict)
    leftovers: tuple[LeftoverRounding | None, LeftoverRounding | None] = (None, None)
    reference_runs: dict[str, Run] = field(default_factory=dict)
    port_runs: dict[str, Run] = field(default_factory=dict)
    """By the name of their case: those that were compared."""
    layer_pairs: list[Pair] = field(default_factory=list)
    output_pairs: dict[str, Pair] = field(default_factory=dict)
    padding: Literal["padded", "alone"] | None = None
    notes: list[str] = field(default_factory=list)
    reordered: set[str] = field(default_factory=set)
    """Outputs whose axes the port has in another order."""

    def __post_init__(self) -> None:
        self.healing = Healing(self.reference, self.port)
        self._lists = Lists()

    @property
    def pairs(self) -> list[Pair]:
        return [*self.layer_pairs, *self.output_pairs.values()]

    @property
    def left_out(self) -> set[str]:
        """By the user's pairs."""
        names = (name for name, other in self.given_pairs.items() if other is None)
        return {name if is_output(name) or name in self.reference.layers else OUTPUT + name for name in names}

    def meeting(self, reference: Run, port: Run, runs: Mapping[str, Run]) -> Meeting:
        """`runs` are the reference's, among which are a padded batch's items."""
        alone = tuple(runs[name] for name in reference.case.items)
        ahead = self.port.log_probabilities - self.reference.log_probabilities
        return Meeting(reference, port, alone, bool(alone) and self.padding == "alone", ahead)

    def _all_rows(self, reference: Run, port: Run) -> list[Compared]:
        meeting = self._meet(reference, port)
        return self._padded_rows(meeting) if meeting.alone else self._rows(meeting)

    def _meet(self, reference: Run, port: Run) -> Meeting:
        for run, leftover in zip((reference, port), self.leftovers, strict=True):
            if leftover and not run.error and not run.rounding.keys() >= run.values.keys():
                run.rounding = leftover(run)
        meeting = replace(self.meeting(reference, port, self.reference_runs), apart=False)
        self._pair(meeting)
        return meeting

    def _pair(self, meeting: Meeting) -> None:
        reference, port = meeting.pattern, meeting.port
        if not self.output_pairs:
            found = pair_layers(
                self.reference, reference.values, reference.noise, self.port, port.values, self.given_pairs
            )
            layers = [pair for pair in found if not is_output(pair.reference)]
            self.layer_pairs = reconsidered(layers, self.reference, self.port, (reference, port))
            self.output_pairs = {pair.reference: pair for pair in found if is_output(pair.reference)}
        elif meeting.reference.error:
            return
        optional = {OUTPUT + name for name in self.reference.auxiliary} - {main_output(reference.values)}
        # Where one side returns a list with an entry for each item, another batch has other outputs.
        paired = pair_outputs(reference, port, list(self.output_pairs.values()), optional, self.left_out)
        if not paired:
            raise PortamentoError(
                "the pairs leave out every output, so nothing would be compared", "Keep at least one."
            )
        merged = self.output_pairs | {pair.reference: pair for pair in paired}
        self.output_pairs = {pair.reference: pair for pair in paired} | merged if not self.port_runs else merged

    def _padded_rows(self, meeting: Meeting) -> list[Compared]:
        """The port may match the reference either padded as it is, or run on each item alone."""
        unpadded_only = bool(meeting.reference.error)
        padded = [] if unpadded_only else self._rows(meeting)
        if padded and all(row.passed for row in padded):
            self.padding = "padded"
            return padded
        apart = self._rows(replace(meeting, apart=True))
        # A loss has no value for an item alone, so it is excused only where the layers before it differed too.
        first_wrong = next((row.name for row in padded if not row.passed), None)
        if first_wrong is not None and all(row.name != first_wrong for row in apart):
            return padded
        if all(row.passed for row in apart) and any(is_output(row.name) for row in apart):
            self.padding = "alone"
            return apart
        if self.port.padding_caveat and (unpadded_only or not self.reference.padding_caveat):
            self.notes.append(f"A padded batch differs from its clips run alone: {self.port.padding_caveat}.")
            return []
        if unpadded_only:
            return apart
        # Report the reading under which the port stays right for longer.
        return max(padded, apart, key=lambda rows: next((n for n, row in enumerate(rows) if not row.passed), -1))

    def _rows(self, meeting: Meeting) -> list[Compared]:
        rows = self.healing.faults_kept(self._judged(meeting), meeting.reference, meeting.port)
        first_miss = next((row.times_noise for row in rows if not row.passed), math.inf)
        if first_miss <= SUSPICIOUS and measure_further(self.reference, meeting.reference):
            return self._rows(meeting)
        wrong = misses(rows, meeting.port)
        if wrong and (precise := self._with_a_precise_port(meeting, max(row.relative for row in wrong))):
            if _NOISIER not in self.notes:
                self.notes.append(_NOISIER)
            return precise
        return rows

    def _with_a_precise_port(self, meeting: Meeting, worst: float) -> list[Compared] | None:
        """The rows, if the port agrees once its own arithmetic is precise: it was then only the noisier of the two."""
        port = meeting.port
        if isinstance(self.port, Replay) or any(self.leftovers):
            return None
        if worst > (LOOSEST_OUTPUT if self.port.approximates else NEARLY):
            return None
        overrides = (
            replace(port.overrides, careful=True) if self.port.approximates else replace(port.overrides, dtype=FLOAT64)
        )
        precise = Run(port.case, layers=port.layers, until=port.until)
        try:
            record(self.port, port.case.inputs, self.spool, precise.values, overrides, port.layers)
        except CannotRun:
            if port.until not in precise.values:
                return None
        if port.until:
            precise.values |= {name: port.values[name] for name in outputs_of(port.values)}
        rows = self.healing.faults_kept(self._judged(replace(meeting, port=precise)), meeting.reference, precise)
        return None if misses(rows, precise) else rows

    def _judged(self, meeting: Meeting) -> dict[Pair, Compared]:
        reference, port = meeting.reference, meeting.port
        main, case = main_output(meeting.pattern.values), reference.case.name
        rows = {}
        for pair in (pair for pair in self.pairs if pair.reference in meeting.pattern.values):
            if pair.port == ABSENT or (pair.port not in port.values and is_output(pair.reference)):
                rows[pair] = unmeasured(pair, case, MISSING)
            elif pair.port in port.values and (aligned := meeting.aligned(pair)):
                noise = reference.noise.get(pair.reference, Size())
                for item in meeting.alone if meeting.apart else ():
                    noise |= item.noise.get(pair.reference, Size())
                rounding = rounding_noise(pair, reference, port) if any(self.leftovers) else None
                rows[pair] = judge(pair, case, *aligned.joined(), noise, rounding)
                if pair.reference == main and not aligned.reference[0].size:
                    rows[pair] = unmeasured(pair, case, "the output is empty, so nothing was compared")
                if aligned.reordered and is_output(pair.reference):
                    self.reordered.add(pair.reference)
        if not meeting.alone:
            for last, problem in self._lists.too_long(reference, port):
                if output := self.output_pairs.get(last):
                    rows[output] = unmeasured(output, case, problem)
        return rows
