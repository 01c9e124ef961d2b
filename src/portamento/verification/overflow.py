"""A port that is right in float32 may still leave float16's range."""

from contextlib import suppress
from dataclasses import replace

from portamento.model import CannotRun, Divergence, Outcome, Overrides, Runner
from portamento.model.findings import Operations, failed
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT16, is_float
from portamento.tensors.size import gap, masked, numeric, size_of
from portamento.verification.causes.precision import (
    FLOAT16_MAX,
    MASK_FIX,
    MASK_OVERFLOW,
    OVERFLOW_FIX,
    mask_beyond_float16,
)
from portamento.verification.layers import Comparison
from portamento.verification.probe.trying import LOUD
from portamento.verification.recording import listen, record
from portamento.verification.runs import Run
from portamento.verification.tolerance import signal_of

_RUINED = 0.25  # of a layer's size; float16's rounding stays far below this, and an overflow doesn't
_UNDERFLOW_FIX = "Compute that layer in float32, or raise its epsilon or floor: float16 has nothing below 6e-8."


def check_overflow(comparison: Comparison, port: Runner, in_float16: Overrides, may_move: bool) -> Outcome:
    """`port` is the model as it is. If its outputs `may_move` far for another reason, only NaN is ruin."""
    first, *others = comparison.port_runs.values()
    # Audio past full scale is a fair test of a formula, and not of a range.
    quiet = [run for run in others if run.case.variation == "level" and run.case.name != LOUD]
    padded = [run for run in others if run.case.items]
    large = [run for run in others if run.case.outputs_only and not (run.case.derived or run.case.items)]
    narrow_layers: set[str] = set()
    for run in (first, *large, *quiet, *padded):
        try:
            narrow = record(port, run.case.inputs, comparison.spool, {}, in_float16, run.layers)
        except CannotRun as error:
            if "overflow" not in str(error):
                return Outcome(notes=(f"Overflow was not checked: the port can't compute in float16 here ({error}).",))
            # As when a mask's -1e9 is put into a float16 tensor.
            evidence = f"It is right in float32, and in float16 it raises {error}"
            layer = _raising_layer(port, run, in_float16)
            name = _in_reference(comparison, layer)
            return failed(Divergence(name, MASK_OVERFLOW, MASK_FIX, (evidence,), layer, run.case.name))
        narrow_layers |= {name for name, tensor in narrow.items() if tensor.dtype == FLOAT16}
        if fault := _ruin(comparison, run, narrow, only_nans=may_move or run is not first):
            return failed(_with_its_mask(fault, comparison, port, run, in_float16))
    return _check_ranges(comparison, narrow_layers)


def _raising_layer(port: Runner, run: Run, in_float16: Overrides) -> str:
    """The innermost that was entered and not left; or in the model's own code, the first value that never came."""
    running: list[str] = []
    heard = set()

    def hear(name: str, values: Array) -> None:
        heard.add(name)
        if name.endswith("<"):
            running.append(name[:-1])

    with suppress(CannotRun):
        listen(port, run.case.inputs, hear, replace(in_float16, watch=frozenset(run.values)))
    return next(name for name in (*reversed(running), *run.values) if name not in heard)


def _with_its_mask(
    fault: Divergence, comparison: Comparison, port: Runner, run: Run, in_float16: Overrides
) -> Divergence:
    """A mask becomes infinite where it is made, and NaN only in a later layer."""
    try:
        step = mask_beyond_float16(port.tape(run.case.inputs, (), replace(in_float16, until=fault.port_layer)))
    except CannotRun:
        return fault
    if step is None:
        return fault
    if any(pair.port == step.layer for pair in comparison.pairs):
        fault = replace(fault, layer=_in_reference(comparison, step.layer), port_layer=step.layer)
    return replace(fault, cause=MASK_OVERFLOW, fix=MASK_FIX, operation=Operations(None, step.operation))


def _ruin(comparison: Comparison, wide: Run, narrow: Tensors, only_nans: bool) -> Divergence | None:
    def ruined(name: str) -> bool:
        if name not in narrow or narrow[name].shape != wide.values[name].shape or not is_float(narrow[name].dtype):
            return False
        wanted, found = wide.values[name].read(), narrow[name].read()
        if (mask := masked(wanted)) is not None:
            wanted, found = wanted[~mask], found[~mask]
        error, size = gap(wanted, found), size_of(wanted)
        return size.finite and (not error.finite or (not only_nans and error.rms > _RUINED * size.rms))

    outputs = [pair.port for pair in comparison.output_pairs.values() if pair.port in wide.values]
    if not any(map(ruined, outputs)):
        return None
    name = next(filter(ruined, wide.values))
    peak = size_of(signal_of(wide.values[name].read())).peak
    evidence = f"It is right in float32, where its output on {wide.case.name} reaches {peak:.4g}."
    fault = Divergence(
        _in_reference(comparison, name), "float16 overflow", OVERFLOW_FIX, (evidence,), name, wide.case.name
    )
    return replace(fault, cause="float16 underflow", fix=_UNDERFLOW_FIX) if wide.case.variation == "level" else fault


def _in_reference(comparison: Comparison, layer: str) -> str:
    return next((pair.reference for pair in comparison.pairs if pair.port == layer), layer)


def _check_ranges(comparison: Comparison, narrow_layers: set[str]) -> Outcome:
    """This machine may have computed in float32 what its users' will not."""
    runs = [run for run in comparison.port_runs.values() if not run.case.items and not run.case.extreme]
    peaks = []

    def hear(name: str, values: Array) -> None:
        if name in narrow_layers and values.size:  # a mask is negative, and may become -inf
            peaks.append((max(float(numeric(values).max()), size_of(signal_of(values)).peak), name))

    # Layers may not have been kept, and one frame of a long recording is enough to overflow.
    for run in runs if narrow_layers else ():
        with suppress(CannotRun):
            listen(comparison.port, run.case.inputs, hear, run.overrides)
    if not peaks:
        return Outcome("passed")
    peak, layer = max(peaks)
    said = f"The largest activation is {peak:.5g}, in {layer}, and float16 ends at 65,504."
    if peak > FLOAT16_MAX:
        return failed(Divergence(_in_reference(comparison, layer), "float16 overflow", OVERFLOW_FIX, (said,), layer))
    return Outcome("passed", notes=(said,))
