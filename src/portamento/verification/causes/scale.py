"""The port is off by a constant: a factor, an offset, a bias, or the weight of one branch."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from portamento.tensors import Array
from portamento.verification.layout import layouts
from portamento.verification.suspect import Finding, Suspect, View


def _comparable(suspect: Suspect) -> Iterator[tuple[int, View]]:
    for nth, view in enumerate(suspect.views):
        if view.reference.shape == view.port.shape and view.error.finite and view.reference.size:
            yield nth, view


def _is_affine(nth: int, gain: Array | float, offset: Array | float, suspect: Suspect) -> bool:
    view = suspect.views[nth]
    try:
        return view.agree(view.reference.astype(np.float64) * gain + offset, view.port)
    except ValueError:  # what was taken for channels has another length here
        return False


def scale_or_offset(suspect: Suspect) -> Finding | None:
    for nth, view in _comparable(suspect):
        reference, port = view.reference.astype(np.float64), view.port.astype(np.float64)
        says = f"The port's {view.what} is the reference's"
        if not reference.any():
            continue
        if not port.any():
            holds = partial(_is_affine, nth, 0.0, 0.0)
            return Finding(
                "left zero (a scale of 0)", "Compute it.", f"The port's {view.what} is all zeros.", holds=holds
            )
        gain, offset = float(np.vdot(reference, port) / np.vdot(reference, reference)), float(np.mean(port - reference))
        varied = reference.size > 2 and np.ptp(reference) and np.ptp(port)
        # Any one number is some multiple of another. But lengths are few, and the other cases will tell.
        if not varied and np.any(reference != np.rint(reference)):
            continue
        if gain and (varied or (gain * 16).is_integer()) and (holds := partial(_is_affine, nth, gain, 0.0))(suspect):
            cause = "opposite sign (a constant scale of -1)" if abs(gain + 1) < 1e-5 else "constant scale"
            return Finding(cause, f"Multiply it by {1 / gain:.6g}.", f"{says} times {gain:.6g}.", holds=holds)
        if (holds := partial(_is_affine, nth, 1.0, offset))(suspect):
            evidence = f"{says} plus {offset:.6g}."
            return Finding("constant offset", f"Remove an offset of {offset:.6g}.", evidence, holds=holds)
        gain, offset = np.polyfit(reference.ravel(), port.ravel(), 1) if varied else (1.0, 0.0)
        if varied and (holds := partial(_is_affine, nth, gain, offset))(suspect):
            evidence = f"{says} times {gain:.6g}, plus {offset:.6g}."
            return Finding("constant scale and offset", "Remove both.", evidence, holds=holds)
    return None


def conjugate(suspect: Suspect) -> Finding | None:
    for nth, view in _comparable(suspect):
        holds: Callable[[Suspect], bool] = partial(_is_affine, nth, np.array([1.0, -1.0]), 0.0)
        if view.reference.shape[-1:] == (2,) and view.reference.size > 4 and holds(suspect):
            evidence = f"The port's {view.what} is the reference's with its imaginary part negated."
            return Finding("complex conjugate", "Change the sign of the imaginary part.", evidence, holds=holds)
    return None


def lost_bias(suspect: Suspect) -> Finding | None:
    for nth, view in _comparable(suspect):
        difference = view.port.astype(np.float64) - view.reference
        for axis, length in enumerate(view.reference.shape):
            if not 1 < length <= view.reference.size // 2:
                continue
            bias = difference.mean(tuple(set(range(difference.ndim)) - {axis}), keepdims=True)
            if (holds := partial(_is_affine, nth, 1.0, bias))(suspect):
                evidence = f"The error is one constant for each of {bias.size} channels, and goes when they are added."
                fix = "Give the layer its bias, and check that the bias is loaded."
                return Finding("lost bias", fix, evidence, holds=holds)
    return None


def _is_off_by_a_branch(nth: int, name: str, gain: float, suspect: Suspect) -> bool:
    view, values = suspect.views[nth], dict(suspect.recent()).get(name, np.zeros(0))
    laid_out = (layout.apply(values) for layout in layouts(values.shape, view.reference.shape)[:2])
    return any(view.agree(view.reference + gain * branch.astype(np.float64), view.port) for branch in laid_out)


def branch_weight(suspect: Suspect) -> Finding | None:
    """A residual branch is added with another factor, or not at all."""
    for nth, view in _comparable(suspect):
        difference = view.port.astype(np.float64) - view.reference
        for name, values in suspect.recent():
            for layout in layouts(values.shape, view.reference.shape)[:2] if values.any() and values.size > 2 else ():
                branch = layout.apply(values).astype(np.float64)
                gain = float(np.vdot(branch, difference) / np.vdot(branch, branch))
                if view.agree(view.reference + gain * branch, view.port):
                    evidence = f"The port's {view.what} is the reference's plus {gain:.4g} times {name}."
                    cause = "missing residual" if abs(gain + 1) < 1e-3 else "constant scale"
                    holds = partial(_is_off_by_a_branch, nth, name, gain)
                    return Finding(cause, f"Check the factor with which {name} is added.", evidence, holds=holds)
    return None
