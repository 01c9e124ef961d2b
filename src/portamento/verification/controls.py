"""Relative lengths are usually given as 1, and a shift as 0. Ignoring them then changes nothing."""

from collections.abc import Iterator

import numpy as np

from portamento.model import Arrays, Divergence, Outcome
from portamento.model.findings import NOT_RUN, failed
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import numeric, size_of
from portamento.verification.layers import Comparison
from portamento.verification.noise import apart
from portamento.verification.probe.trying import outputs_on
from portamento.verification.recording import OUTPUT
from portamento.verification.runs import Replay
from portamento.verification.timing import main_input

_MOST_VALUES = 16
_FACTOR = 0.7
_CLEARLY = 1e-3  # of an output's size


def _changed(inputs: Arrays, main: str) -> Iterator[tuple[str, Arrays]]:
    for name, values in inputs.items():
        if name != main and is_float(values.dtype) and values.ndim < 2 and 0 < values.size <= _MOST_VALUES:
            other = numeric(values) * _FACTOR if values.any() else np.full(values.shape, _FACTOR)
            yield name, inputs | {name: np.asarray(other, values.dtype)}


def _moved(before: Arrays, after: Arrays) -> Iterator[str]:
    for name, values in before.items():
        reshaped = name not in after or after[name].shape != values.shape
        if reshaped or apart(values, after[name]).rms > _CLEARLY * size_of(values).rms:
            yield name


def check_controls(comparison: Comparison) -> Outcome:
    """Only a port that doesn't answer to one at all fails, since padded frames may rightly differ."""
    reference, port = comparison.reference, comparison.port
    case = next(iter(comparison.port_runs.values())).case
    names = reference.input_names(case.inputs)
    changes = list(_changed(case.inputs, main_input(case.inputs, names)))
    if not changes or isinstance(reference, Replay) or isinstance(port, Replay):
        return NOT_RUN
    wanted, found = outputs_on(reference, case.inputs), outputs_on(port, case.inputs)
    for name, inputs in changes:
        wanted_after, found_after = outputs_on(reference, inputs), outputs_on(port, inputs)
        if not (wanted and found and wanted_after and found_after):
            continue
        moved = [OUTPUT + one for one in _moved(wanted, wanted_after) if OUTPUT + one in comparison.output_pairs]
        if moved and all(np.array_equal(values, found_after.get(one, ())) for one, values in found.items()):
            evidence = f"With {names[name]} at {inputs[name].tolist()} the reference changes, and the port doesn't."
            fix = f"Use {names[name]} in the port. If it is meant for one value only, leave `state` out of --vary."
            return failed(Divergence(moved[0], "input ignored", fix, (evidence,), case=case.name))
    return NOT_RUN
