"""The one path of every verification: stages that each return a result, and the verdict that is made from them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from portamento import extras
from portamento.errors import MissingExtra, PortamentoError, within_memory
from portamento.model import Artifact, Assumption, Divergence, LoadedModel, Outcome
from portamento.model.findings import NOT_RUN, PASSED, Status, failed
from portamento.model.residency import taking_turns
from portamento.room import require_memory
from portamento.tensors import Tensors
from portamento.verification import known_faults, remarks
from portamento.verification.controls import check_controls
from portamento.verification.coverage import coverage_of, require_a_signal
from portamento.verification.decoding import check_decoding
from portamento.verification.faults.search import Faults, find_faults
from portamento.verification.gradients import Gradients, check_gradients
from portamento.verification.in_use import check_in_use, generated
from portamento.verification.matching.links import Mapped
from portamento.verification.networks import Models, UnroundedRun, loaded_bytes
from portamento.verification.overflow import check_overflow
from portamento.verification.probe import NoInputs, Probe
from portamento.verification.spool import Spool
from portamento.verification.surroundings import Surroundings, check_surroundings
from portamento.verification.task import check_task, main_row
from portamento.verification.transducing import check_transducer
from portamento.verification.verdict import NO_OUTPUTS, Implementation, Level, Levels, Verdict
from portamento.verification.weights import Accounted, WeightsFound, check_account, check_by_value, link_weights
from portamento.verification.weights.unreached import unreached_weights

_AROUND_THE_NETWORK = ("vocabulary", "decoding")


@dataclass(frozen=True)
class Options:
    pairs: Mapping[str, str | None] = field(default_factory=dict)
    budget: float | None = None
    require: Collection[Level] = ()
    weights_suffice: bool = False
    """If the models can't be run here, judge their weights alone instead of raising."""
    evaluate: bool = False
    """A port in training mode is no fault: it is a twin that was only just made."""
    rounded_from: Tensors = field(default_factory=dict)
    """The weights of the float32 export that a lossy port was made from. It has tables that the reference lacks."""


@within_memory()
@taking_turns()
def compare(reference: Artifact, port: Artifact, probe: Probe, options: Options) -> Verdict:
    """Weights, settings, layers, the task, the cost, and the port's own runtime. A wrong port is a result."""
    require_memory_for(reference, port)
    accounted = check_account(reference, port)
    defects = known_faults.defects_of(port, reference)
    try:
        verdict = _by_running(reference, port, accounted, probe, options, runs=not defects)
    except PortamentoError as error:
        known_wrong = bool(accounted and accounted.outcome.fault)
        unrunnable_here = isinstance(error, (MissingExtra, NoInputs)) and (options.weights_suffice or known_wrong)
        if not unrunnable_here and not defects:
            raise
        verdict = _without_running(reference, port, accounted, error)
    known_faults.name_causes(verdict, accounted)
    for defect in defects:
        verdict.fail("task", defect)
    verdict.notes = list(dict.fromkeys([*reference.notes, *port.notes, *verdict.notes]))
    verdict.conclude(options.require)
    verdict.assumptions = _assumptions(reference, port, bool(verdict) and verdict.levels.outputs == "passed")
    return verdict


def _by_running(
    reference: Artifact, port: Artifact, accounted: Accounted | None, probe: Probe, options: Options, runs: bool
) -> Verdict:
    models = Models(reference, port, probe, options.evaluate, options.rounded_from)
    front_ends = models.reference.front_end, models.port.front_end
    surroundings = check_surroundings(reference.settings(), port.settings(), front_ends)
    if surroundings.input.fault:
        decoding = _only_if_failed(surroundings.decoding)
        verdict = _verdict(accounted.outcome if accounted else NOT_RUN, [surroundings.input], [decoding])
        verdict.divergences[1:1] = _behind_the_front_end(models, accounted, options, verdict)
    else:
        with Spool() as spool:
            attempt = models.compare(accounted, options.pairs, spool)
            verdict = _judge(models, attempt, surroundings, probe, options, runs)
    verdict.reference = _implementation(models.reference)
    verdict.port = verdict.port or _implementation(models.port)
    return verdict


def _implementation(model: LoadedModel) -> Implementation:
    return Implementation(model.runner.description, model.runner.stand_in)


def _behind_the_front_end(
    models: Models, accounted: Accounted | None, options: Options, verdict: Verdict
) -> list[Divergence]:
    """The network's own faults, on what the reference's front end makes. How a batch is padded is the front end's."""
    models.cases = [case for case in models.cases if not case.items]
    with Spool() as spool, suppress(PortamentoError):
        wrong = models.compare(accounted, options.pairs, spool).wrong
        faults = find_faults(wrong).found if wrong else []
        verdict._mends = {fault.told(): fault.mend for fault in faults if fault.mend}
        return [fault.told() for fault in faults]
    return []


def require_memory_for(*artifacts: Artifact) -> None:
    """They can take turns, so the largest decides. With no framework, nothing will be run."""
    advice = "Verify it on a larger machine. `convert --no-verify` needs little memory, and so does `diff`."
    if extras.any_installed():
        require_memory(max(map(loaded_bytes, artifacts)), "running this model", advice)


def compare_weights(reference: Artifact, port: Artifact) -> Verdict:
    """For a port that has nothing to be run against."""
    accounted = check_account(reference, port)
    return _verdict(accounted.outcome if accounted else NOT_RUN, [], [])


def _without_running(reference: Artifact, port: Artifact, accounted: Accounted | None, why: PortamentoError) -> Verdict:
    surroundings = check_surroundings(reference.settings(), port.settings(), (None, None))
    note = Outcome(notes=(f"{NO_OUTPUTS}: {why.problem}. {' '.join(why.advice)}",))
    outputs, task = ([_only_if_failed(outcome)] for outcome in (surroundings.input, surroundings.decoding))
    return _verdict(accounted.outcome if accounted else NOT_RUN, [*outputs, note], task)


def _judge(
    models: Models, attempt: UnroundedRun, surroundings: Surroundings, probe: Probe, options: Options, runs: bool
) -> Verdict:
    """Unless the port `runs`, its own runtime is not started: it may crash."""
    main, wrong = attempt.main, attempt.wrong
    require_a_signal(main)
    differing = len(attempt.accounted.differing) if attempt.accounted else 0
    faults = find_faults(wrong, differing) if wrong else Faults([], main)
    if faults.found:
        layers = failed(faults.found[0].told(), *faults.notes)
    else:
        layers = NOT_RUN if attempt.still_rounded else PASSED
    mapped = link_weights(main) if probe.gradients or not attempt.accounted else Mapped()
    weights = _weights(attempt, mapped)
    gradients = check_gradients(main, mapped) if probe.gradients and not wrong else Gradients()
    controls = check_controls(main) if "state" in probe.vary and not wrong else NOT_RUN
    overflow = NOT_RUN if wrong else _overflow(models, attempt)
    decoded = None
    if runs and not wrong:
        decoded = check_decoding(models, attempt, probe, options.budget, surroundings.decoding)
    in_use = decoded or check_in_use(models, attempt, options.budget, overflow)
    in_use = check_transducer(models, attempt, options.budget, in_use)

    told = Outcome(notes=remarks.on(models, attempt, probe, in_use.cost is not None))
    beside_layers = (surroundings.input, gradients.outcome, controls, overflow, in_use.own_runtime)
    settings = _only_if_failed(surroundings.decoding)
    verdict = _verdict(
        weights.outcome, [told, layers, *map(_only_if_failed, beside_layers)], [in_use.words, settings, in_use.costed]
    )
    if in_use.runtime:
        verdict.port = Implementation(f"{in_use.runtime}, with its layers in {models.port.runner.description}", False)
    comparisons = list(attempt.networks.values())
    if not attempt.unbounded or wrong:
        verdict.layers = [row for comparison in comparisons for row in comparison.layers()]
        verdict.unpaired = main.unpaired()
        verdict.unpaired.reference += gradients.unpaired
    verdict.gradients = list(gradients.rows)
    verdict.cases = [name for comparison in comparisons for name in comparison.port_runs]
    verdict.padding = next((comparison.padding for comparison in comparisons if comparison.padding), None)
    verdict.transcripts = list(in_use.transcripts)
    verdict.cost = in_use.cost
    verdict.coverage = coverage_of(comparisons, probe, weights.unreached)
    if faults.found:
        past_them = _past_the_layers(models, faults) if wrong is main else []
        around = [outcome.fault for outcome in (surroundings.decoding, *past_them) if outcome.fault]
        verdict.divergences = [*(fault.told() for fault in faults.found), *around]
        verdict._pictures = faults.found[0].pictures
        verdict._mends = {fault.told(): fault.mend for fault in faults.found if fault.mend}
    return verdict


def _past_the_layers(models: Models, faults: Faults) -> list[Outcome]:
    """What is still wrong once every layer is right: weights that no input reached, and labels."""
    mended = faults.past_them
    if mended is None:
        return []
    weights = NOT_RUN if faults.borrowed else check_by_value(mended, link_weights(mended), {}).outcome
    row = main_row(mended)
    return [weights, check_task(mended, row, models.reference, models.port).outcome if row else NOT_RUN]


def _weights(attempt: UnroundedRun, mapped: Mapped) -> WeightsFound:
    if attempt.accounted:
        unreached = () if attempt.wrong else unreached_weights(attempt.main)
        return WeightsFound(attempt.accounted.after(attempt.main), unreached)
    if attempt.unbounded:
        return WeightsFound(NOT_RUN)
    return check_by_value(attempt.main, mapped, attempt.port.made_from)


def _overflow(models: Models, attempt: UnroundedRun) -> Outcome:
    rounding = attempt.port.rounding
    if rounding is None or rounding.in_float16 is None or attempt.port.obstacle:
        return NOT_RUN
    # A waveform that has only moved in phase or in time is far from the reference's, and is not ruined.
    may_move = rounding.scheme != "float16" or generated(models, attempt) is not None
    return check_overflow(attempt.main, models.port.runner, rounding.in_float16, may_move)


def _only_if_failed(outcome: Outcome) -> Outcome:
    """For a stage that can fail its level, and can't pass it alone."""
    return outcome if outcome.fault else replace(outcome, status="not_run")


def _status(outcomes: list[Outcome]) -> Status:
    reached = {outcome.status for outcome in outcomes}
    return "failed" if "failed" in reached else "passed" if "passed" in reached else "not_run"


def _verdict(weights: Outcome, outputs: list[Outcome], task: list[Outcome]) -> Verdict:
    # A wrong layer says more than a wrong tensor, and a wrong tensor more than its cost.
    by_weight = [*outputs, weights, *task]
    faults = [outcome.fault for outcome in by_weight if outcome.fault]
    # Transcripts and a cost go wrong with whatever is wrong before them. Labels are wrong by themselves.
    faults = faults[:1] + [fault for fault in faults[1:] if fault.layer in _AROUND_THE_NETWORK]
    return Verdict(
        levels=Levels(weights.status, _status(outputs), _status(task)),
        first_divergence=next(iter(faults), None),
        divergences=faults,
        notes=[note for outcome in by_weight for note in outcome.notes],
    )


def _assumptions(reference: Artifact, port: Artifact, agreed: bool) -> list[Assumption]:
    """One that only one side had to make is tested by the other side's record, if both are of a family."""
    shared = {one.key for one in reference.assumptions} & {one.key for one in port.assumptions}
    everything = (*reference.assumptions, *port.assumptions)
    recorded = bool(everything) and agreed and all(artifact.canonical() for artifact in (reference, port))
    found = {}
    for assumption in everything:
        tested = recorded and assumption.key not in (*shared, "vocabulary")
        found[assumption.key, repr(assumption.value)] = (
            replace(assumption, status="confirmed") if tested else assumption
        )
    return list(found.values())
