"""The port was right on other inputs, and is wrong on a variation of them."""

import numpy as np

from portamento.model import VARIATIONS, Arrays, Case, Overrides
from portamento.tensors import Array
from portamento.tensors.size import Size
from portamento.verification.layers import Comparison, Failure
from portamento.verification.pairing import agree
from portamento.verification.probe.fixed_padding import PADDED_IN_PLACE
from portamento.verification.recording import tapped
from portamento.verification.suspect import Finding

_MEANT_FOR = {
    "length": "one length",
    "batch": "one item at a time",
    "level": "one level",
    "state": "a state at rest",
    "repeat": "one call",
}


def way_out(case: Case) -> str:
    assert case.variation is not None
    others = ",".join(other for other in VARIATIONS if other != case.variation)
    flags = f"--vary length, or --vary {others}" if case.variation == "batch" else f"--vary {others}"
    meant_for = "inputs with no padding" if case.name == PADDED_IN_PLACE else _MEANT_FOR[case.variation]
    return f"If the port is meant only for {meant_for}, verify it with {flags}."


def variation_cause(comparison: Comparison, failure: Failure) -> Finding | None:
    case = failure.reference.case
    if case.items:
        return _padding(comparison, failure)
    if case.variation == "length" and not case.extreme:
        return _one_length(comparison, failure)
    tests = {"batch": _batching, "state": _state_ignored, "repeat": _state_kept}
    return tests[case.variation](comparison, failure) if case.variation in tests else None


def _port_value(comparison: Comparison, failure: Failure, inputs: Arrays) -> Array | None:
    """At the first wrong layer, on a first call with other inputs."""
    name = failure.first.port_name
    return tapped(comparison.port, inputs, {name}, Overrides(until=name)).get(name)


def _agrees(failure: Failure, wanted: Array, found: Array | None) -> bool:
    return found is not None and agree(wanted, found, Size(failure.first.noise, failure.first.noise))


def _one_length(comparison: Comparison, failure: Failure) -> Finding | None:
    """A window that ends, or padding that depends on the length, is right at some other lengths too."""
    case, name = failure.reference.case, failure.first.name
    right = {run.case.length for run in comparison.port_runs.values() if run.case is not case and not run.case.items}
    if len(right - {0}) > 1:
        return None
    others = (one for one in comparison.cases if one.variation == "length" and one.length not in (*right, case.length))
    for other in (one for one in others if not (one.outputs_only or one.items)):
        wanted = tapped(comparison.reference, other.inputs, {name}, Overrides(until=name)).get(name)
        if wanted is not None and _agrees(failure, wanted, _port_value(comparison, failure, other.inputs)):
            return None
    shapes = ", ".join(str(values.shape) for values in case.inputs.values())
    return Finding(
        "holds only at one length",
        "Look for a length or a mask that was fixed when the port was traced.",
        f"The port is right on {next(iter(comparison.port_runs))}, and wrong on inputs of shape {shapes}.",
        general=True,
    )


def _padding(comparison: Comparison, failure: Failure) -> Finding | None:
    """Every item was right alone. A batch with no padding in it tells padding from batching."""
    row, item = failure.first, comparison.reference_runs[failure.reference.case.items[0]]
    if failure.port.error or row.name not in item.values or item.case.name not in comparison.port_runs:
        return None
    twice = {name: np.concatenate([a, a]) if a.shape[:1] == (1,) else a for name, a in item.case.inputs.items()}
    found = _port_value(comparison, failure, twice)
    if found is not None and found.shape[:1] == (2,) and not _agrees(failure, item.values[row.name].read(), found[1:]):
        return None
    return Finding(
        "padding that leaks",
        "Mask the padded frames there: in attention, in statistics over time, and before a convolution.",
        "Each item is right by itself, and wrong on its own frames once it is padded.",
    )


def _batching(comparison: Comparison, failure: Failure) -> Finding | None:
    row, inputs = failure.first, failure.reference.case.inputs
    if failure.port.error or row.problem:
        return Finding(
            "holds only for one batch size",
            "Look for a batch size that was fixed, or an axis that was squeezed.",
            f"The port is right on {next(iter(comparison.port_runs))}.",
        )
    wanted = failure.reference.values[row.name].read()
    first = {name: a[:1] if a.shape[:1] == (2,) else a for name, a in inputs.items()}
    second = {name: a[1:] if a.shape[:1] == (2,) else a for name, a in inputs.items()}
    alone = (_port_value(comparison, failure, item) for item in (first, second))
    if wanted.shape[:1] == (2,) and all(_agrees(failure, wanted[n : n + 1], found) for n, found in enumerate(alone)):
        return Finding(
            "items of a batch mix",
            "Keep the batch axis out of statistics and reshapes there.",
            "Each item is right by itself, and wrong beside another.",
        )
    return None


def _state_ignored(comparison: Comparison, failure: Failure) -> Finding | None:
    name = failure.first.port_name
    at_rest = (run for run in comparison.port_runs.values() if not run.case.derived and name in run.values)
    if name in failure.port.values and any(
        np.array_equal(run.values[name].read(), failure.port.values[name].read()) for run in at_rest
    ):
        return Finding(
            "state ignored",
            "Pass the incoming state to that layer.",
            "The port gives the same there with a state as with none, and the reference doesn't.",
        )
    return None


def _state_kept(comparison: Comparison, failure: Failure) -> Finding | None:
    row, inputs = failure.first, failure.reference.case.inputs
    if row.name not in failure.reference.values:
        return None
    if _agrees(failure, failure.reference.values[row.name].read(), _port_value(comparison, failure, inputs)):
        return Finding(
            "state kept between calls",
            "Reset that state, or that cache, at the start of each call.",
            "On a first call the port is right on the same inputs.",
        )
    return None
