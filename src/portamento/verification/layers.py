"""Run both models on every case, and hold each pair of layers to its tolerance."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from portamento import progress
from portamento.errors import PortamentoError
from portamento.model import CannotRun, Case, Runner
from portamento.tensors.dtypes import FLOAT64
from portamento.tensors.size import Size
from portamento.verification.aligning import Meeting
from portamento.verification.estimates import COSTLY_BYTES, Estimates, layer_bytes
from portamento.verification.healing import NEARLY, Healing
from portamento.verification.judging import judge, rounding_noise, unmeasured
from portamento.verification.noise import Noise
from portamento.verification.outputs import ABSENT, pair_outputs
from portamento.verification.pairing import Pair, pair_layers
from portamento.verification.recording import NO_LAYERS, OUTPUT, is_output, listen, main_output, outputs_of, record
from portamento.verification.runs import Replay, Run, forget_layers, measure_noise, refusal, run_case
from portamento.verification.sections import sections, with_layers
from portamento.verification.spool import Spool
from portamento.verification.stability import instability, with_floor
from portamento.verification.verdict import Compared, Skipped, Unpaired

MISSING = "the port didn't return it"

_PLAINLY_WRONG = 1000  # times an estimate of the noise, which is 100 times the tolerance

LeftoverRounding = Callable[[Run], Noise]
"""How far the rounding that could not be taken out of a model moves each value of a run."""


@dataclass
class Failure:
    """The first case on which the port was wrong."""

    reference: Run
    port: Run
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
    leftovers: tuple[LeftoverRounding | None, LeftoverRounding | None] = (None, None)
    reference_runs: dict[str, Run] = field(default_factory=dict)
    port_runs: dict[str, Run] = field(default_factory=dict)
    """By the name of their case: those that were compared."""
    layer_pairs: list[Pair] = field(default_factory=list)
    output_pairs: dict[str, Pair] = field(default_factory=dict)
    worst: dict[str, Compared] = field(default_factory=dict)
    failure: Failure | None = None
    padding: Literal["padded", "alone"] | None = None
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reordered: set[str] = field(default_factory=set)
    """Outputs whose axes the port has in another order."""

    def __post_init__(self) -> None:
        self.healing = Healing(self.reference, self.port)
        self._estimates: Estimates | None = None
        self._padded_items: set[str] = set()

    @property
    def pairs(self) -> list[Pair]:
        return [*self.layer_pairs, *self.output_pairs.values()]

    @property
    def left_out(self) -> set[str]:
        """By the user's pairs."""
        names = (name for name, other in self.given_pairs.items() if other is None)
        return {name if is_output(name) or name in self.reference.layers else OUTPUT + name for name in names}

    def run(self, cases: list[Case]) -> "Comparison":
        """Stops at the first case that fails."""
        self._padded_items = {name for case in cases if case.items and self._port_takes(case) for name in case.items}
        with progress.task("Running both models", len(cases)) as advance:
            for case in cases:
                self._make_room()
                self._run_case(case)
                advance(1)
                if self.failure:
                    return self
        if not self.port_runs:
            reasons = (f"Not run on {one.case}: {one.reason}." for one in self.skipped[:3])
            raise PortamentoError("the two models could not be run on any one input", *reasons)
        self._square_outputs()
        self._make_room()
        return self

    def meeting(self, reference: Run, port: Run, runs: Mapping[str, Run]) -> Meeting:
        """`runs` are the reference's, among which are a padded batch's items."""
        alone = tuple(runs[name] for name in reference.case.items)
        ahead = self.port.log_probabilities - self.reference.log_probabilities
        return Meeting(reference, port, alone, bool(alone) and self.padding == "alone", ahead)

    def _port_takes(self, case: Case) -> bool:
        return not refusal(self.port, case)

    def _first_runs(self) -> tuple[Run, Run]:
        name, port = next(iter(self.port_runs.items()))
        return self.reference_runs[name], port

    def _make_room(self) -> None:
        """Cases that have passed are seldom looked at again."""
        if self.spool.crowded and not self.failure:
            for runner, runs in ((self.reference, self.reference_runs), (self.port, self.port_runs)):
                for run in runs.values():
                    forget_layers(runner, run, self.spool)

    def _skip(self, case: Case, reason: str) -> None:
        self.skipped.append(Skipped(case.variation, case.name, reason))

    def _run_case(self, case: Case) -> None:
        declined = "" if case.reference_only else refusal(self.port, case)
        # The reference is needed all the same on what may be an item of a padded batch.
        if declined and (case.extreme or case.items):
            return self._skip(case, f"the port can't be, as {declined}")
        if not set(case.items) <= set(self.reference_runs):
            return self._skip(case, "the reference can't be, as its items were not")
        reference = self._run_reference(case)
        if reason := self._why_no_reference(reference):
            return self._skip(case, reason)
        compared = not (declined or case.reference_only)
        port = None
        if compared and self._estimates and not case.items and case.name not in self._padded_items:
            port = run_case(self.port, case, self.spool, reference.layers)
            if rows := self._rows_within_an_estimate(reference, port):
                self.reference_runs[case.name] = reference
                return self._conclude(reference, port, rows)
        if reason := self._measure(reference, port):
            return self._skip(case, reason)
        self.reference_runs[case.name] = reference
        if declined:
            return self._skip(case, f"the port can't be, as {declined}")
        if compared:
            self._hold_port_to(reference, port or run_case(self.port, case, self.spool, reference.layers))
        return None

    def _run_reference(self, case: Case) -> Run:
        # Layers are paired on the first case, however large it is.
        layers = NO_LAYERS if case.outputs_only and self.port_runs else None
        if declined := refusal(self.reference, case):
            return Run(case, error=declined, layers=layers)
        return replace(run_case(self.reference, case, self.spool, layers), layers=layers)

    def _why_no_reference(self, run: Run) -> str:
        """Empty if the port can be held to this run."""
        case = run.case
        if not run.error or (case.items and self.port_runs):
            return ""  # where only a padded batch is refused, the port can still be held to the items alone
        if refusal(self.reference, case):
            return f"the reference can't be, as {run.error}"
        if case.derived or case.extreme:
            return f"the reference raised {run.error}"
        raise PortamentoError(
            f"the reference can't be run on {case.name}: {run.error}",
            "Check the inputs' shapes, dtypes and order, and that they are long enough for one frame.",
        )

    def _measure(self, reference: Run, port: Run | None) -> str:
        """Give a run its noise. Says why no port can be held to it, if none can."""
        case = reference.case
        if not (port and case.outputs_only and self._plainly_wrong(reference, port)):
            measure_noise(self.reference, reference, self.reference_runs)
        if reference.error or case.items or not self.port_runs or not (case.derived or case.extreme):
            return ""
        reason = instability(reference)
        reference.noise = with_floor(reference, self._first_runs()[0]).noise
        return reason

    def _meet(self, reference: Run, port: Run) -> Meeting:
        for run, leftover in zip((reference, port), self.leftovers, strict=True):
            if leftover and not run.error and not run.rounding.keys() >= run.values.keys():
                run.rounding = leftover(run)
        meeting = replace(self.meeting(reference, port, self.reference_runs), apart=False)
        self._pair(meeting)
        return meeting

    def _agreed_before(self, rows: Mapping[Pair, Compared]) -> list[Compared]:
        """Without the layers that have differed, and healed."""
        agreed = self.worst.keys() - self.healing.witnesses.keys()
        return [row for row in rows.values() if row.passed or row.name in agreed or is_output(row.name)]

    def _rows_within_an_estimate(self, reference: Run, port: Run) -> list[Compared]:
        """Empty, unless they all pass. The reference is left with the last estimate that was tried."""
        if port.error or not self._estimates or instability(reference):
            return []
        meeting = self._meet(reference, port)
        for noise in self._estimates.of(reference):
            reference.noise = noise
            reference.noise = with_floor(reference, self._first_runs()[0]).noise
            rows = self._agreed_before(self._judged(meeting))
            if all(row.passed for row in rows if not (reference.until and is_output(row.name))):
                return rows
        return []

    def _plainly_wrong(self, reference: Run, port: Run) -> bool:
        """So far beyond the estimate of the noise that measuring it would change nothing."""
        if port.error or not reference.noise or reference.case.derived:
            return False
        wrong = (row for row in self._agreed_before(self._judged(self._meet(reference, port))) if not row.passed)
        return next((row.times_noise > _PLAINLY_WRONG for row in wrong), False)

    def _hold_port_to(self, reference: Run, port: Run) -> None:
        case = reference.case
        if port.error and not self.port_runs and not case.derived:
            raise PortamentoError(
                f"the port can't be run on {case.name}: {port.error}",
                "It has to take the same inputs as the reference.",
            )
        if port.error and not self.port_runs:
            return self._skip(case, f"the port raised {port.error}")
        if port.error:
            reached = port.values if reference.layers is None else self._layers_reached(port)
            unreached = next((pair for pair in self.pairs if pair.port not in reached), self.pairs[-1])
            return self._conclude(reference, port, [unmeasured(unreached, case.name, f"the port raised {port.error}")])
        rows = self._all_rows(reference, port)
        if reference.layers is not None and not reference.error and not all(row.passed for row in rows):
            reference, port, rows = self._first_wrong_section(reference, port) or (reference, port, rows)
        if not self.port_runs and layer_bytes(reference) > COSTLY_BYTES and not isinstance(self.reference, Replay):
            self._estimates = Estimates(self.reference, reference)
        return self._conclude(reference, port, rows)

    def _layers_reached(self, port: Run) -> set[str]:
        reached: set[str] = set()
        with suppress(CannotRun):
            listen(self.port, port.case.inputs, lambda name, _: reached.add(name), port.overrides)
        return reached

    def _all_rows(self, reference: Run, port: Run) -> list[Compared]:
        meeting = self._meet(reference, port)
        return self._padded_rows(meeting) if meeting.alone else self._rows(meeting)

    def _first_wrong_section(self, reference: Run, port: Run) -> tuple[Run, Run, list[Compared]] | None:
        """For a case whose outputs are wrong, and whose layers were not kept."""
        small_reference, small_port = self._first_runs()
        agreed = self.worst.keys() - self.healing.witnesses.keys()
        pairs = [pair for pair in self.layer_pairs if pair.reference in agreed]
        for section in sections(pairs, small_reference, reference):
            names, port_names = [pair.reference for pair in section], [pair.port for pair in section]
            wanted = with_layers(self.reference, reference, names, small_reference, self.spool)
            found = with_layers(self.port, port, port_names, small_port, self.spool)
            if reference.case.items or not self._rows_within_an_estimate(wanted, found):
                self._measure(wanted, None if reference.case.items else found)
                wanted.noise |= reference.noise
                rows = self._all_rows(wanted, found)
                if any(not row.passed and not is_output(row.name) for row in rows):
                    return wanted, found, rows
            del wanted, found  # before the next section is recorded
        return None

    def _conclude(self, reference: Run, port: Run, rows: list[Compared]) -> None:
        for row in rows:
            known = self.worst.get(row.name)
            if known is None or not row.passed or row.times_noise > known.times_noise:
                self.worst[row.name] = row
        if not all(row.passed for row in rows):
            self.failure = Failure(reference, port, rows, bool(self.port_runs))
        if rows:
            self.port_runs[reference.case.name] = port

    def _pair(self, meeting: Meeting) -> None:
        reference, port = meeting.pattern, meeting.port
        if not self.output_pairs:
            found = pair_layers(
                self.reference, reference.values, reference.noise, self.port, port.values, self.given_pairs
            )
            self.layer_pairs = [pair for pair in found if not is_output(pair.reference)]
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
        wrong = [row for row in rows if not row.passed]
        if wrong and all(row.relative < NEARLY for row in wrong) and (precise := self._in_float64(meeting)):
            if (note := _NOISIER) not in self.notes:
                self.notes.append(note)
            return precise
        return rows

    def _in_float64(self, meeting: Meeting) -> list[Compared] | None:
        """The rows, if the port agrees once its own arithmetic is precise: it was then only the noisier of the two."""
        precise = Run(meeting.port.case)
        if isinstance(self.port, Replay) or any(self.leftovers) or meeting.port.until:
            return None
        try:
            overrides = replace(precise.overrides, dtype=FLOAT64)
            record(self.port, precise.case.inputs, self.spool, precise.values, overrides, meeting.port.layers)
        except CannotRun:
            return None
        rows = self.healing.faults_kept(self._judged(replace(meeting, port=precise)), meeting.reference, precise)
        return rows if all(row.passed for row in rows) else None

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
        return rows

    def _square_outputs(self) -> None:
        """A square output that is transposed is wrong, unless another length showed it to be the port's layout."""
        for pair in (pair for pair in self.output_pairs.values() if pair.reference in self.reordered):
            runs = [
                (self.reference_runs[name], port)
                for name, port in self.port_runs.items()
                if not port.case.items and pair.port in port.values
            ]
            if all(reference.values[pair.reference].shape == port.values[pair.port].shape for reference, port in runs):
                reference, port = runs[0]
                arrays = reference.values[pair.reference].read(), port.values[pair.port].read()
                rounding = rounding_noise(pair, reference, port) if any(self.leftovers) else None
                row = judge(pair, reference.case.name, *arrays, reference.noise.get(pair.reference, Size()), rounding)
                self.worst[pair.reference] = row
                self.reordered.discard(pair.reference)
                if not row.passed:
                    self.failure = self.failure or Failure(reference, port, [row], False)

    def layers(self) -> list[Compared]:
        rows = (self.worst[pair.reference] for pair in self.pairs if pair.reference in self.worst)
        return [row for row in rows if not (row.passed and row.name in self.healing.witnesses)]

    def unpaired(self) -> Unpaired:
        reference, port = self._first_runs()
        rows = self.layers()
        compared = {row.name for row in rows}, {row.port_name for row in rows}
        return Unpaired(
            [layer for layer in reference.values if layer not in compared[0]],
            [layer for layer in port.values if layer not in compared[1]],
        )

    def outputs_left_out(self) -> list[str]:
        names = (name for case in self.port_runs for name in outputs_of(self.reference_runs[case].values))
        return [name for name in dict.fromkeys(names) if name not in self.output_pairs]


_NOISIER = "The port's own float32 rounding is above the reference's, so its layers were compared in float64."
