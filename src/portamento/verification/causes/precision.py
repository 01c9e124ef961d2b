"""Part of the port computes in half precision."""

import numpy as np

from portamento.model import Overrides
from portamento.model.tape import Step, Tape
from portamento.tensors.dtypes import DTYPES, FLOAT16, HALVES, is_float, ulp
from portamento.tensors.size import gap, masked, numeric, size_of
from portamento.verification.layout import aligned, best_layout
from portamento.verification.operations.equals import visible_in
from portamento.verification.recording import tapped
from portamento.verification.suspect import Finding, Suspect

FLOAT16_MAX = 65_504.0
OVERFLOW_FIX = "Compute that layer in float32 or bfloat16, or scale its input down."

MASK_OVERFLOW = "float16 overflow of a mask"
MASK_FIX = "Mask with a number that float16 holds, such as -1e4, and don't add two masks together."

_SHRINK = 2.0**-10
_ENOUGH_VALUES = 8  # fewer may be round numbers by chance


def overflow(suspect: Suspect) -> Finding | None:
    for view in suspect.views:
        if view.reference.shape != view.port.shape:
            continue
        beyond = np.abs(view.reference) >= FLOAT16_MAX
        lost = ~(np.abs(view.port[beyond]) < FLOAT16_MAX) & ~np.isclose(view.port[beyond], view.reference[beyond], 1e-3)
        if lost.any() and np.all(~(np.abs(view.port[beyond]) > FLOAT16_MAX) | np.isinf(view.port[beyond])):
            evidence = (
                f"The reference's {view.what} reaches {size_of(view.reference).peak:.6g}, and float16 ends at 65,504."
            )
            return Finding("float16 overflow", OVERFLOW_FIX, evidence)
    # A square or a product inside the layer may overflow although its input and its output both fit.
    entered, view = suspect.entered, suspect.views[-1]
    if entered is None or not suspect.own or view.error.rms < 0.05 * view.tolerance.scale.rms:
        return None
    if (peak := size_of(entered).peak) < 16:
        return None
    pair, small = suspect.victim, entered * _SHRINK
    given = tapped(
        suspect.port, suspect.inputs, {f"{pair.port}<"}, Overrides(watch=frozenset([pair.port]), until=pair.port)
    )
    layout = best_layout(given[f"{pair.port}<"], entered) if given else None
    if layout is None:
        return None
    reference, port = (
        tapped(runner, suspect.inputs, {name}, Overrides(feed={name: fed}, until=name)).get(name)
        for runner, name, fed in (
            (suspect.reference, pair.reference, small),
            (suspect.port, pair.port, layout.undo(small, given[f"{pair.port}<"].shape)),
        )
    )
    port = None if reference is None or port is None else aligned(port, reference)
    # With a wrong weight the error would shrink along with the input, and stay finite.
    broken = not view.error.finite or np.mean(view.port == 0) > 0.5 or suspect.kind == "norm"
    if (
        broken
        and reference is not None
        and port is not None
        and gap(reference, port).rms < 0.01 * size_of(reference).rms
    ):
        return Finding(
            "float16 overflow", OVERFLOW_FIX, f"Its input reaches {peak:.4g}. Scaled down, both sides agree."
        )
    return None


def _infinite_mask(tape: Tape) -> tuple[Step, float] | None:
    """The first step whose result isn't finite, and its lowest number, if that step makes a mask."""
    for step in tape.steps:
        made = [tape.values[key] for key in step.writes if key in tape.values and tape.values[key].size]
        if any(is_float(values.dtype) and not size_of(values).finite for values in made):
            read = [tape.values[key] for key in step.reads if key in tape.values and tape.values[key].size]
            numbers = [one for one in step.operation.arguments.values() if type(one) in (int, float)]
            hides = any(visible_in(values) is not None or masked(values) is not None for values in read) or not read
            lowest = min([*numbers, *(float(numeric(one).min()) for one in read)], default=0)
            overflowed = made[0].dtype == FLOAT16 and -np.inf < lowest <= -FLOAT16_MAX
            times_zero = lowest == -np.inf and np.isnan(numeric(made[0])).any()
            return (step, lowest) if hides and (overflowed or times_zero) else None
    return None


def mask_beyond_float16(tape: Tape) -> Step | None:
    found = _infinite_mask(tape)
    return found[0] if found and found[1] > -np.inf else None


def overflowing_mask(suspect: Suspect) -> Finding | None:
    port = None if suspect.views[-1].error.finite else suspect.parting.port
    found = _infinite_mask(port.tape) if port else None
    if found is None:
        return None
    step, lowest = found
    if lowest == -np.inf:  # a converter stored it so, or the code says so
        evidence = f"The port's first NaN is made by {step.operation.name}, from a mask's 0 and -inf."
        return Finding("mask of -inf (as after a float16 overflow)", MASK_FIX, evidence)
    evidence = f"The port's first infinity is a mask's, made by {step.operation.name}, and NaN follows from it."
    return Finding(MASK_OVERFLOW, MASK_FIX, evidence)


def rounding(suspect: Suspect) -> Finding | None:
    for view in (view for view in suspect.views if view.port.size >= _ENOUGH_VALUES):
        for dtype in map(DTYPES.__getitem__, HALVES):
            with np.errstate(over="ignore"):
                fits = np.array_equal(view.port.astype(dtype).astype(view.port.dtype), view.port)
            if fits and view.error.rms < 4 * ulp(dtype) * view.tolerance.scale.rms:
                return Finding(
                    "half precision",
                    "Compute in float32 there, or compare with a reference that rounds in the same way.",
                    f"The port's {view.what} holds only {dtype} numbers, and its error is the size of their rounding.",
                )
    return None
