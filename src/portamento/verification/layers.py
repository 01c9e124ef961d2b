"""Run both models on one case after another, until one fails."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from portamento import progress
from portamento.errors import PortamentoError
from portamento.model import CannotRun, Case
from portamento.tensors.size import Size
from portamento.verification.estimates import Estimates
from portamento.verification.judging import judge, rounding_noise, unmeasured
from portamento.verification.landmarks import choose_landmarks, run_with_landmarks, suspicion
from portamento.verification.pairing import Pair
from portamento.verification.recording import NO_LAYERS, is_output, listen, outputs_of
from portamento.verification.rows import Rows, misses
from portamento.verification.runs import Replay, Run, forget_layers, measure_noise, refusal, run_case
from portamento.verification.sections import sections, shows_each_frame, with_layers
from portamento.verification.stability import instability, with_floor
from portamento.verification.tolerance import SUSPICIOUS
from portamento.verification.verdict import Compared, Skipped, Unpaired

_PLAINLY_WRONG = 1000  # times an estimate of the noise, which is 100 times the tolerance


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
class Comparison(Rows):
    cases: list[Case] = field(default_factory=list)
    worst: dict[str, Compared] = field(default_factory=dict)
    failure: Failure | None = None
    skipped: list[Skipped] = field(default_factory=list)
    searched: set[str] = field(default_factory=set)
    """Cases whose layers were too large to keep, and were all compared a section at a time."""
    further: list["Comparison"] = field(default_factory=list)
    """Of the same two runners on other inputs, which reach other layers: a decoder's, say."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._estimates: Estimates | None = None
        self._padded_items: set[str] = set()
        self._given: set[str] = set()
        """The cases that hold the user's own inputs. For a padded batch those are its items."""

    def run(self, cases: list[Case]) -> "Comparison":
        """Stops at the first case that fails."""
        self.cases = cases
        self._padded_items = {name for case in cases if case.items and self._port_takes(case) for name in case.items}
        self._given = {name for case in cases if not case.derived for name in case.items or (case.name,)}
        with progress.task("Running both models", len(cases)) as advance:
            for case in cases:
                self._make_room()
                self._run_case(case)
                advance(1)
                if self.failure:
                    return self
        if not self.port_runs:
            reasons = (one.note for one in self.skipped[:3])
            advice = "Give --inputs that both take, or none for a graph of fixed shapes."
            raise PortamentoError("the two models could not be run on any one input", *reasons, advice)
        self._square_outputs()
        self._make_room()
        return self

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
            return self._skip(case, f"the port doesn't take it, as {declined}")
        if not set(case.items) <= set(self.reference_runs):
            return self._skip(case, "its items were not run")
        reference = self._run_reference(case)
        if reason := self._why_no_reference(reference):
            return self._skip(case, reason)
        compared = not (declined or case.reference_only)
        port = None
        if compared and self._estimates and self._estimates.suit(case) and case.name not in self._padded_items:
            port = self._run_port(reference)
            if rows := self._rows_within_an_estimate(reference, port):
                self.reference_runs[case.name] = reference
                return self._conclude(*self._with_sections(reference, port, rows))
        if reason := self._measure(reference, port):
            return self._skip(case, reason)
        self.reference_runs[case.name] = reference
        if declined:
            return self._skip(case, f"the port doesn't take it, as {declined}")
        if compared:
            self._hold_port_to(reference, port or self._run_port(reference))
        return None

    def _run_reference(self, case: Case) -> Run:
        # Layers are paired on the first case, however large it is.
        layers = NO_LAYERS if case.outputs_only and self.port_runs else None
        if declined := refusal(self.reference, case):
            return Run(case, error=declined, layers=layers)
        if landmarks := self._landmarks(case):
            return run_with_landmarks(self.reference, case, self.spool, [pair.reference for pair in landmarks])
        return replace(run_case(self.reference, case, self.spool, layers), layers=layers)

    def _run_port(self, reference: Run) -> Run:
        if landmarks := self._landmarks(reference.case):
            return run_with_landmarks(self.port, reference.case, self.spool, [pair.port for pair in landmarks])
        return run_case(self.port, reference.case, self.spool, reference.layers)

    def _landmarks(self, case: Case) -> list[Pair]:
        """For a large case that the user gave. Rounding that is left in would hide all that they could show."""
        given = case.outputs_only and case.name in self._given and not case.reference_only
        traced = isinstance(self.reference, Replay) or isinstance(self.port, Replay)
        if not (given and self.port_runs) or traced or any(self.leftovers):
            return []
        return choose_landmarks(self._agreed_pairs(), self._first_runs()[0], case)

    def _agreed_pairs(self) -> list[Pair]:
        """The layers that have agreed so far, and did not have to heal."""
        agreed = self.worst.keys() - self.healing.witnesses.keys()
        return [pair for pair in self.layer_pairs if pair.reference in agreed]

    def _why_no_reference(self, run: Run) -> str:
        """Empty if the port can be held to this run."""
        case = run.case
        if not run.error or (case.items and self.port_runs):
            return ""  # where only a padded batch is refused, the port can still be held to the items alone
        if refusal(self.reference, case):
            return f"the reference doesn't take it, as {run.error}"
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
            if not misses(rows, reference):
                return rows
        return []

    def _plainly_wrong(self, reference: Run, port: Run) -> bool:
        """So far beyond the estimate of the noise that measuring it would change nothing."""
        if port.error or not reference.noise or reference.case.derived:
            return False
        rows = self._agreed_before(self._judged(self._meet(reference, port)))
        wrong = [row.times_noise for row in rows if not row.passed]
        return bool(wrong) and wrong[0] > SUSPICIOUS and max(wrong) > _PLAINLY_WRONG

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
        if not self.port_runs and not isinstance(self.reference, Replay):
            self._estimates = Estimates(self.reference, reference)
        return self._conclude(*self._with_sections(reference, port, rows))

    def _with_sections(self, reference: Run, port: Run, rows: list[Compared]) -> tuple[Run, Run, list[Compared]]:
        """Where layers were not kept, they are searched if there is a sign of a fault, or if one could be hidden."""
        if reference.layers is None or reference.error:
            return reference, port, rows
        case, small = reference.case, self._first_runs()[0]
        suspected = suspicion(self._landmarks(case), reference, port, small.noise)
        reference.landmarks, port.landmarks = {}, {}
        passed = all(row.passed for row in rows)
        vouched_for = passed and shows_each_frame(reference, small)
        if (passed and case.name not in self._given) or (vouched_for and not suspected):
            return reference, port, rows
        pairs = self._agreed_pairs()
        start = pairs.index(suspected.after) + 1 if suspected and suspected.after else 0
        # If only a landmark spoke against the port, it is cleared once it and the layers after it agree.
        earlier = [] if vouched_for else pairs[:start]
        if passed and len(earlier) == start:
            self.searched.add(case.name)
        found = (self._first_wrong_section(reference, port, part) for part in (pairs[start:], earlier))
        return next(filter(None, found), (reference, port, rows))

    def _layers_reached(self, port: Run) -> set[str]:
        reached: set[str] = set()
        with suppress(CannotRun):
            listen(self.port, port.case.inputs, lambda name, _: reached.add(name), port.overrides)
        return reached

    def _first_wrong_section(
        self, reference: Run, port: Run, pairs: list[Pair]
    ) -> tuple[Run, Run, list[Compared]] | None:
        small_reference, small_port = self._first_runs()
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
