"""Verify a Core ML program against what it was made from."""

from dataclasses import replace

import numpy as np

from portamento import progress
from portamento.api import foreign
from portamento.sources.probes import Probe
from portamento.errors import PortamentoError, some
from portamento.families import FAMILIES
from portamento.families.wav2vec2 import coreml_files
from portamento.families.wav2vec2.coreml_load import AudioProgram
from portamento.model import PLAIN, Arrays, CannotRun, Model, LoadedModel
from portamento.verification import task
from portamento.model import Case
from portamento.verification.lossy import Lossy
from portamento.verification.originals import find_originals, rounds_to
from portamento.verification.runs import Replay
from portamento.verification.tolerance import LOOSEST_OUTPUT
from portamento.model import Divergence
from portamento.verification.verdict import Verdict
from portamento.verification.compare import Checks, check_outputs
from portamento.backends.coreml import apple
from portamento.backends.coreml.runner import MilRunner
from portamento.speech.features import network_inputs
from portamento.tensors import Rounded
from portamento.tensors.dtypes import FLOAT16, FLOAT32
from portamento.tensors.tensor import leeway

NOT_APPLE = "Apple's runtime was not run, since it exists only on macOS: the program ran in Portamento's interpreter."
_PARTED = 0.1  # of a layer's size: more than any rounding of one weight does


def as_reference(verdict: Verdict, ours: LoadedModel, theirs: LoadedModel) -> tuple[LoadedModel, LoadedModel]:
    """Both sides made ready for the same inputs, and a program on the reference's side without its rounding."""
    if isinstance(program := ours.runner, MilRunner):
        if not isinstance(theirs.runner, MilRunner):
            verdict.notes.append(
                NOT_APPLE if not apple.available() else "Apple's runtime was not run on the reference."
            )
            if isinstance(program, AudioProgram) and not isinstance(theirs.runner, Replay):
                program.stop_at_the_head()
        ours = replace(ours, runner=program.unrounded())
    sides = [ours, theirs]
    for one, other in ((0, 1), (1, 0)):
        own, heard = sides[one], sides[other].front_end
        if own.normalises is not None and heard and heard.normalize:
            if isinstance(sides[other].runner, Replay):
                raise PortamentoError(
                    "the program normalises its own audio, and the trace holds audio that is normalised already",
                    "Verify it against the model itself.",
                )
            sides[other] = foreign.hearing_raw_audio(sides[other], own.normalises)
        elif own.lengths and own.front_end and heard and any(a.key == "normalize" for a in own.assumptions):
            # A program that doesn't say leaves the normalising to its caller.
            sides[one] = replace(own, front_end=replace(own.front_end, normalize=heard.normalize))
    return sides[0], sides[1]


def check_weights(verdict: Verdict, reference: Model, port: Model) -> Arrays:
    """Level 1. Returns the reference's values for each constant that is a rounding of them."""
    family, exact = FAMILIES[reference.family], {}
    ours, theirs, found = family.comparable(reference), family.comparable(port), coreml_files.surveyed(port.checkpoint)
    wrong = [name for name in {**ours, **theirs} if name not in ours or name not in theirs]
    wrong += [n for n, (_, value) in found.neutral.items() if n in ours and (ours[n].read() != value).any()]
    with progress.task("Reading the weights back"):
        for constant, wanted in coreml_files.held_values(port.checkpoint, reference.config, ours).items():
            stored = port.checkpoint[constant]
            for name, tensor in wanted:
                values = tensor.read().astype(FLOAT32, copy=False)
                if values.size != stored.size or not rounds_to(values.reshape(stored.shape), stored, leeway(tensor)):
                    wrong.append(name)
                elif isinstance(stored, Rounded) or stored.dtype == FLOAT16:
                    exact[constant] = values.reshape(stored.shape)
    verdict.levels.weights = "passed"
    if wrong:
        evidence = f"{some(wrong)} should have the reference's values, or their rounding."
        verdict.fail("weights", Divergence(wrong[0].rpartition(".")[0], "different weights", evidence=(evidence,)))
    return exact


def check_program(
    verdict: Verdict,
    sides: tuple[LoadedModel, LoadedModel],
    models: tuple[Model | None, Model | None],
    probe: Probe,
    checks: Checks,
    budget: float | None,
) -> None:
    native, weights = sides[1].runner, Verdict()
    assert isinstance(native, MilRunner)
    lost: list[str] = []
    if models[0] and models[1] and models[0].family == models[1].family:
        exact = check_weights(weights, models[0], models[1])
    else:
        exact, lost = find_originals(weights, sides[0].runner.weights(), native.weights())
    ours, theirs = as_reference(verdict, foreign.evaluated(sides[0]), sides[1])
    wide = replace(theirs, runner=native.unrounded(exact))
    if theirs.runner is not native:  # it was given the reference's normalisation
        assert ours.normalises is not None
        wide = foreign.hearing_raw_audio(replace(wide, front_end=sides[1].front_end), ours.normalises)
    lossy = native.half or any(isinstance(tensor, Rounded) for tensor in native.weights().values())
    if lossy:
        half = (theirs.runner, PLAIN) if native.half else None
        checks = replace(checks, lossy=Lossy(ours.runner, budget, half, theirs.runner, native.half))
    cases, layers = (
        probe.cases(ours, theirs),
        replace(verdict, notes=[], transcripts=[], levels=replace(verdict.levels)),
    )
    check_outputs(layers, ours, wide, cases, checks)
    parted = next((row for row in layers.layers if not row.relative < _PARTED), None)
    if lost and layers.levels.outputs == "failed" and not (parted or weights.first_divergence) and layers.layers:
        foreign.check_cost_alone(verdict, ours, theirs, probe, budget, f"no original was found for {some(lost, 3)}")
    else:
        notes = ["The port is lossy: layers were compared without its rounding, and its cost with it."] * lossy
        vars(verdict).update(vars(layers), notes=verdict.notes + notes + layers.notes)
    verdict.levels.weights = weights.levels.weights
    verdict.first_divergence = verdict.first_divergence or weights.first_divergence
    if verdict.first_divergence is None:
        _note_padding(verdict, ours, theirs, cases, probe)
    if apple.available() and verdict.first_divergence is None:
        _check_on_apple(verdict, native, cases, theirs.labelled, budget if lossy else LOOSEST_OUTPUT)
    else:
        verdict.notes.append(NOT_APPLE if not apple.available() else "Apple's runtime was not run: the port failed.")


def _note_padding(verdict: Verdict, ours: LoadedModel, theirs: LoadedModel, cases: list[Case], probe: Probe) -> None:
    """Both sides heard the same padding, so what it does to the model has to be told apart."""
    if not (cases[0].name.endswith(", padded") and ours.front_end and not ours.lengths):
        return
    alone = network_inputs(ours.front_end, [probe.clips(ours.front_end)[0].samples])
    if not ours.runner.declines(alone):
        wanted, padded = (next(iter(ours.runner.run(inputs).values())) for inputs in (alone, cases[0].inputs))
        cost = task.cost([wanted], [padded[:, : wanted.shape[1]]], ours.labelled, None)
        verdict.notes.append(
            f"The program has no mask, so it hears its padding. In the reference, padding {alone['audio'].size:,} "
            f"samples to {cases[0].inputs['audio'].size:,} changes {cost.fraction:.1%} of the {cost.measure}."
        )


def _check_on_apple(
    verdict: Verdict, program: MilRunner, cases: list[Case], labelled: bool, budget: float | None
) -> None:
    inputs = [case.inputs for case in cases if case.name in verdict.cases]
    try:
        found = apple.predictions(program, inputs)
    except CannotRun as error:
        evidence = f"It is right in Portamento's interpreter, and Apple's runtime raises {error}"
        verdict.fail("outputs", Divergence("output", "refused by Apple's runtime", evidence=(evidence,)))
        return
    wanted = [program.run(one) for one in inputs]
    for index, name in enumerate(program.outputs):
        sides = [
            [np.resize(run[name], like[name].shape) for run, like in zip(runs, wanted, strict=True)]
            for runs in (wanted, found)
        ]
        cost = task.cost(sides[0], sides[1], labelled and not index, budget)
        said = f"Apple's runtime was run too: {cost.fraction:.2%} of the {cost.measure} of {name} differs from ours."
        if cost.passed:
            verdict.notes.append(said)
        else:
            verdict.fail("outputs", Divergence(name, "differs in Apple's runtime", evidence=(said,)))
