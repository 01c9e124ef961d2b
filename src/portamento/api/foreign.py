"""Verify models that we know nothing about: live ones, ONNX files and traces."""

from dataclasses import replace

import numpy as np

from portamento.sources.probes import Probe, accepts
from portamento.errors import PortamentoError
from portamento.model import PLAIN, Arrays, CannotRun, Runner, LoadedModel, Overrides
from portamento.verification import task
from portamento.verification.lossy import Lossy
from portamento.verification.runs import Replay
from portamento.verification.verdict import Implementation, Verdict
from portamento.verification.compare import Checks, check_outputs
from portamento.model.altered import Altered
from portamento.speech.features import normalize
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT16, FLOAT32, DType, is_float, is_half


def evaluated(side: LoadedModel) -> LoadedModel:
    return replace(side, runner=Altered(side.runner, Overrides(evaluate=True))) if side.runner.training else side


def _half(runner: Runner) -> DType | None:
    return next((tensor.dtype for tensor in runner.weights().values() if is_half(tensor.dtype)), None)


def _rounded(reference: Runner, port: Runner, dtype: DType) -> dict[str, Array]:
    """The reference's weights in `dtype`, except those that the port has kept whole."""
    whole = {(t.size, float(np.abs(t.read()).max(initial=0))) for t in port.weights().values() if t.dtype == FLOAT32}
    weights = {name: tensor.read() for name, tensor in reference.weights().items() if is_float(tensor.dtype)}
    with np.errstate(over="ignore"):
        return {
            name: values.astype(dtype).astype(values.dtype)
            for name, values in weights.items()
            if (values.size, float(np.abs(values).max(initial=0))) not in whole
        }


def _channels_turned(inputs: Arrays, last: bool) -> Arrays:
    source, destination = (1, -1) if last else (-1, 1)
    return {
        n: np.moveaxis(a, source, destination) if a.ndim > 2 and is_float(a.dtype) else a for n, a in inputs.items()
    }


def check_sides(verdict: Verdict, ours: LoadedModel, theirs: LoadedModel, probe: Probe, checks: Checks, budget: float | None) -> None:
    if ours.runner.training:
        # A port that is in training mode beside a reference that isn't is a fault, and is left to show.
        ours, theirs = evaluated(ours), evaluated(theirs)
        verdict.notes.append("The reference was in training mode, so both models were run in evaluation mode.")
    our_half, their_half = _half(ours.runner), _half(theirs.runner)
    if our_half:
        ours = replace(ours, runner=Altered(ours.runner, Overrides(dtype=FLOAT32)))
    if their_half:
        native = theirs.runner
        first = next(tensor.dtype for tensor in native.weights().values() if is_float(tensor.dtype))
        narrow = Altered(
            native, inputs=lambda fed: {n: a.astype(first) if is_float(a.dtype) else a for n, a in fed.items()}
        )
        theirs = replace(theirs, runner=Altered(native, Overrides(dtype=FLOAT32)))
        if their_half != our_half and not isinstance(ours.runner, Replay):
            checks = replace(
                checks, lossy=Lossy(ours.runner, budget, (narrow, PLAIN) if their_half == FLOAT16 else None)
            )
            ours = replace(ours, runner=Altered(ours.runner, Overrides(weights=_rounded(ours.runner, native, their_half))))
            verdict.notes.append(
                f"The port is {their_half}: its layers are held to the reference with the same rounded weights."
            )
    cases = probe.cases(ours, theirs)
    frameworks = ours.runner.framework, theirs.runner.framework
    if frameworks.count("flax") == 1 and not accepts(theirs, cases[0].inputs):
        turned = replace(
            theirs, runner=Altered(theirs.runner, inputs=lambda a: _channels_turned(a, frameworks[1] == "flax"))
        )
        if accepts(turned, cases[0].inputs):
            theirs = turned
            verdict.notes.append("The port doesn't take the inputs as given, so their channel axis was moved for it.")
    check_outputs(verdict, ours, theirs, cases, replace(checks, weights=True))


def hearing_raw_audio(side: LoadedModel, eps: float) -> LoadedModel:
    """With its normalisation inside, as the other side has it."""

    def normalised(inputs: Arrays) -> Arrays:
        audio = np.zeros_like(inputs["audio"])
        for row, clip, length in zip(audio, inputs["audio"], inputs.get("lengths", [None] * len(audio)), strict=True):
            row[:length] = normalize(clip[:length], eps)
        return inputs | {"audio": audio}

    assert side.front_end is not None
    runner = Altered(side.runner, inputs=normalised) if side.front_end.normalize else side.runner
    return replace(side, runner=runner, front_end=replace(side.front_end, normalize=False))


def check_cost_alone(verdict: Verdict, ours: LoadedModel, theirs: LoadedModel, probe: Probe, budget: float | None, why: str) -> None:
    """For a port whose rounding can't be taken out, and so can't be told from a fault."""
    verdict.reference, verdict.port = (
        Implementation(side.runner.description, side.runner.stand_in) for side in (ours, theirs)
    )
    cases = [case for case in probe.cases(ours, theirs) if not case.items and not theirs.runner.declines(case.inputs)]
    try:
        outputs = [[next(iter(side.runner.run(case.inputs).values())) for case in cases] for side in (ours, theirs)]
        if not cases or [a.shape for a in outputs[0]] != [b.shape for b in outputs[1]]:
            raise CannotRun("they take other inputs, or give outputs of other shapes")
    except CannotRun as error:
        raise PortamentoError(f"the two models can't be compared: {error}", "Check the inputs.") from error
    verdict.cases = [case.name for case in cases]
    verdict.notes.append(f"Layers were not compared: {why}, so only its cost can be measured.")
    if ours.vocabulary and theirs.vocabulary and (fault := task.vocabulary_fault(ours.vocabulary, theirs.vocabulary)):
        verdict.fail("task", fault)
    task.settle_cost(verdict, task.cost(outputs[0], outputs[1], ours.labelled, budget), "output")
