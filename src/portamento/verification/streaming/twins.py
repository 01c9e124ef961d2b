"""A reference that is a step model too is joined along time, and then stands where an offline model would."""

import numpy as np

from portamento.model import Arrays, Runner
from portamento.tensors import Array
from portamento.verification.recording import OUTPUT, is_output
from portamento.verification.streaming.alignment import likely_seam
from portamento.verification.streaming.chunks import Seam
from portamento.verification.streaming.links import Chunked
from portamento.verification.streaming.runners import Joining
from portamento.verification.streaming.step import STATE, StepModel, by_name, everything


def joining_of(reference: Runner, step: StepModel, port: Runner, port_step: StepModel, inputs: Arrays) -> Joining:
    """Where the two take chunks of other lengths, time is the axis on which their shapes differ."""
    values = by_name(list(step.run(reference, inputs, hears=everything)))
    results = _results(step, values)
    twins: Chunked = {}
    if step.cutting.hop != port_step.cutting.hop:
        found = by_name(list(port_step.run(port, inputs, hears=everything)))
        twins = found | {name: found[own] for name, own in zip(results, _results(port_step, found), strict=False)}
    unpacking = _unpacking(reference, step, inputs, values)
    seams = {}
    for name, parts in values.items():
        if name.startswith(STATE):
            seams[name] = Seam()
        elif name in results or not (is_output(name) or name in unpacking):
            seams[name] = _where_they_differ(parts[-1], twins.get(name, parts)[-1]) or likely_seam(parts, step)
    return Joining(seams)


def _results(step: StepModel, values: Chunked) -> list[str]:
    return [name for name in values if is_output(name) and name.removeprefix(OUTPUT) not in step.state.values()]


def _unpacking(runner: Runner, step: StepModel, inputs: Arrays, values: Chunked) -> set[str]:
    """Layers that only take a state apart. They run before the layer that made it, and would get its blame."""
    cutting = step.cutting
    other = inputs | {name: np.flip(inputs[name], axis) for name, axis in cutting.axes.items()}
    first = next(step.run(runner, other, hears=everything)).values
    deaf = {name for name, parts in values.items() if name in first and np.array_equal(parts[0], first[name])}
    if deaf >= set(_results(step, values)):  # it holds back a whole chunk
        return set()
    return {name for name in deaf if not runner.weights_of(name)}


def _where_they_differ(one: Array, other: Array) -> Seam | None:
    axes = [axis for axis, (a, b) in enumerate(zip(one.shape, other.shape, strict=False)) if a != b]
    return Seam(axes[0], stacked=False) if len(axes) == 1 and one.ndim == other.ndim else None
