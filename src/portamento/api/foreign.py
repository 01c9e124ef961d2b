"""Verify models that we know nothing about: live ones, ONNX files and traces."""

from dataclasses import replace

import numpy as np

from portamento.api.probes import Probe, accepts
from portamento.model import PLAIN, Arrays, Runner, Side, Trial
from portamento.parity.lossy import Lossy
from portamento.parity.takes import Replay
from portamento.parity.verdict import Verdict
from portamento.parity.verify import Checks, check_outputs
from portamento.runtimes.altered import Altered
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT16, FLOAT32, DType, is_float, is_half


def evaluated(side: Side) -> Side:
    return replace(side, runner=Altered(side.runner, Trial(evaluate=True))) if side.runner.training else side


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


def check_sides(verdict: Verdict, ours: Side, theirs: Side, probe: Probe, checks: Checks, budget: float | None) -> None:
    if ours.runner.training:
        # A port that is in training mode beside a reference that isn't is a fault, and is left to show.
        ours, theirs = evaluated(ours), evaluated(theirs)
        verdict.notes.append("The reference was in training mode, so both models were run in evaluation mode.")
    our_half, their_half = _half(ours.runner), _half(theirs.runner)
    if our_half:
        ours = replace(ours, runner=Altered(ours.runner, Trial(dtype=FLOAT32)))
    if their_half:
        native = theirs.runner
        first = next(tensor.dtype for tensor in native.weights().values() if is_float(tensor.dtype))
        narrow = Altered(
            native, inputs=lambda fed: {n: a.astype(first) if is_float(a.dtype) else a for n, a in fed.items()}
        )
        theirs = replace(theirs, runner=Altered(native, Trial(dtype=FLOAT32)))
        if their_half != our_half and not isinstance(ours.runner, Replay):
            checks = replace(
                checks, lossy=Lossy(ours.runner, budget, (narrow, PLAIN) if their_half == FLOAT16 else None)
            )
            ours = replace(ours, runner=Altered(ours.runner, Trial(weights=_rounded(ours.runner, native, their_half))))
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
