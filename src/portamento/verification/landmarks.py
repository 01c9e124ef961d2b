"""A few layers, spread through the model, that are compared on the whole of a large case.

Later layers can damp a fault in one frame until the outputs hide it. The next landmark still shows it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from portamento.model import CannotRun, Case, Runner
from portamento.tensors.size import Size
from portamento.verification.aligning import Meeting
from portamento.verification.judging import judge
from portamento.verification.noise import Noise
from portamento.verification.pairing import Pair
from portamento.verification.recording import NO_LAYERS, is_output, record
from portamento.verification.runs import NO_TENSOR, Run
from portamento.verification.sections import growth
from portamento.verification.spool import Spool
from portamento.verification.tolerance import MULTIPLE, SUSPICIOUS

LANDMARK_BYTES = 48 * 2**20
"""Of one model, about."""


def choose_landmarks(pairs: Sequence[Pair], small: Run, large: Case) -> list[Pair]:
    """The outermost layer of each stretch, since a fault inside a block reaches the block's result."""
    if not pairs:
        return []
    nbytes = {pair: small.values[pair.reference].nbytes for pair in pairs}
    typical = median(nbytes.values())
    candidates = [pair for pair in pairs if nbytes[pair] <= 2 * typical]
    count = max(1, int(LANDMARK_BYTES / max(1, typical * growth(small.case, large))))
    length = -(-len(candidates) // count)
    stretches = (candidates[start : start + length] for start in range(0, len(candidates), length))
    return [min(reversed(stretch), key=lambda pair: pair.reference.count(".")) for stretch in stretches]


def run_with_landmarks(runner: Runner, case: Case, spool: Spool, names: Sequence[str]) -> Run:
    """Its `values` are only its outputs."""
    run, only = Run(case, layers=NO_LAYERS), frozenset(names)
    try:
        heard = record(runner, case.inputs, spool, {}, replace(run.overrides, only=only), only)
    except CannotRun as error:
        return replace(run, error=str(error))
    run.values = {name: tensor for name, tensor in heard.items() if is_output(name)}
    run.landmarks = {name: tensor for name, tensor in heard.items() if not is_output(name)}
    return run if run.values else replace(run, error=NO_TENSOR)


@dataclass(frozen=True)
class Suspicion:
    """No verdict, only a reason to look at every layer."""

    after: Pair | None
    """A landmark that still agreed, from which to look first."""


def suspicion(landmarks: Sequence[Pair], reference: Run, port: Run, noise: Noise) -> Suspicion | None:
    meeting = Meeting(_with_landmarks(reference), _with_landmarks(port))
    agreed: list[Pair] = []
    for pair in landmarks:
        heard = pair.reference in reference.landmarks, pair.port in port.landmarks
        if not any(heard):
            continue  # it runs only on shorter inputs
        times_noise = math.inf
        if all(heard) and (aligned := meeting.aligned(pair)):
            row = judge(pair, reference.case.name, *aligned.joined(), noise.get(pair.reference, Size()))
            times_noise = row.times_noise
        if times_noise > SUSPICIOUS:
            # Not the last that agreed, which may be on a branch beside the fault.
            return Suspicion(agreed[-2] if len(agreed) > 1 else None)
        if times_noise <= MULTIPLE:
            agreed.append(pair)
    return None


def _with_landmarks(run: Run) -> Run:
    return replace(run, values=run.landmarks | run.values)
