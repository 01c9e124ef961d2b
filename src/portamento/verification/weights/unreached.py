"""Weights that no input reached, for which agreeing outputs say nothing."""

from collections.abc import Iterable, Sequence

import numpy as np

from portamento.model import Arrays, CannotRun, Overrides, Runner
from portamento.model.randomness import nudged
from portamento.tensors.dtypes import as_real, is_float
from portamento.tensors.size import size_of
from portamento.verification.layers import Comparison
from portamento.verification.noise import apart
from portamento.verification.recording import OUTPUT
from portamento.verification.runs import Run
from portamento.verification.streams import without_chunk

_MOST_EXPERIMENTS = 24


def moves_an_output(runner: Runner, weights: Arrays, runs: Iterable[Run], allowed: dict[str, float]) -> bool:
    """Whether with these weights any of the runs gives another result, by more than is `allowed` for that output."""
    for run in runs:
        for name, values in runner.run(run.case.inputs, None, Overrides(weights=weights)).items():
            before, after = run.values[OUTPUT + name].read(), as_real(values)
            if before.shape != after.shape or apart(before, after).peak > allowed.get(OUTPUT + name, 0.0):
                return True
    return False


def plain_runs(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if not run.error and not run.case.earlier]


def unreached_weights(comparison: Comparison) -> tuple[str, ...]:
    """Those of the reference's layers that never ran. A parent may use them all the same, so that is tried."""
    reference = comparison.reference
    runs = plain_runs(comparison.reference_runs[name] for name in comparison.port_runs)
    heard = {name.partition("#")[0] for run in runs for name in run.values}
    further = (run for other in comparison.further for run in other.reference_runs.values())
    heard |= {name.partition("#")[0] for run in further for name in run.values}
    heard |= {without_chunk(name) for name in heard}  # a stream's layers are heard chunk by chunk
    around = {name[:end] for name in heard for end, char in enumerate(name) if char == "."}
    silent = [layer for layer in reference.layers if layer not in heard and layer not in around]
    if not silent:
        return ()
    weights = reference.weights()
    idle = [[name for name in reference.weights_of(layer) if is_float(weights[name].dtype)] for layer in silent]
    allowed = {row.name: row.tolerance for row in comparison.layers()}
    # Where layers were not listened to, any of them may have run.
    tried = [runs[0], *(run for run in runs[1:] if run.layers is not None)]
    experiments = 0

    def unreached(layers: Sequence[list[str]]) -> list[str]:
        nonlocal experiments
        names = [name for layer in layers for name in layer]
        experiments += 1
        if not names or experiments > _MOST_EXPERIMENTS:
            return []
        values = {name: weights[name].read() for name in names}
        changed = {name: np.abs(nudged(array, size_of(array).rms or 1.0)) for name, array in values.items()}
        if not moves_an_output(reference, changed, tried, allowed):
            return names
        half = len(layers) // 2
        return [*unreached(layers[:half]), *unreached(layers[half:])] if half else []

    idle = list(filter(None, idle))
    try:
        return tuple(unreached(idle))
    except CannotRun:
        return tuple(name for layer in idle for name in layer)
