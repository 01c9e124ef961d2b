"""What a variation can prove: unusual inputs make a model noisier than its own two precisions show."""

from dataclasses import replace

from portamento.tensors.dtypes import is_float
from portamento.tensors.size import Size, size_of
from portamento.verification.recording import main_output, outputs_of
from portamento.verification.runs import Run
from portamento.verification.tolerance import LOOSEST_OUTPUT, MULTIPLE, signal_of

_EXTREME_FLOOR = 5e-6
"""Of a layer's size. Sums over a long input, and saturated functions, are where right implementations differ most."""


def instability(run: Run) -> str:
    """Why no port can be held to this run of the reference. Empty if one can."""
    if not run.values[main_output(run.values)].size:
        return "the reference gives nothing on it"
    for name in outputs_of(run.values):
        values, noise = run.values[name].read(), run.noise.get(name, Size())
        scale = size_of(signal_of(values))
        if not scale.finite:
            return "the reference gives NaN on it"
        allowed = LOOSEST_OUTPUT * scale.rms / MULTIPLE if is_float(values.dtype) else 0.0
        if noise.rms > allowed:
            return f"the reference's own rounding decides its {name} there"
    return ""


def with_floor(run: Run, ordinary: Run) -> Run:
    """An extreme case's noise is taken as no less than an `ordinary` one's: on silence it can come out as nothing."""
    if not run.case.extreme or run.case.variation not in (None, "level", "length"):
        return run
    noise = {}
    for name, tensor in run.values.items():
        noise[name] = run.noise.get(name, Size()) | ordinary.noise.get(name, Size())
        if is_float(tensor.dtype) and (scale := size_of(signal_of(tensor.read()))).finite:
            noise[name] |= scale * _EXTREME_FLOOR
    return replace(run, noise=noise)
