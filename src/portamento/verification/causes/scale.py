"""The port is off by a constant: a factor, an offset, a bias, or the weight of one branch."""

import numpy as np

from portamento.verification.layout import layouts
from portamento.verification.suspect import Finding, Suspect, View


def _comparable(suspect: Suspect) -> list[View]:
    return [view for view in suspect.views if view.reference.shape == view.port.shape and view.error.finite]


def scale_or_offset(suspect: Suspect) -> Finding | None:
    for view in (
        view
        for view in _comparable(suspect)
        if view.reference.size > 2 and np.ptp(view.reference) and np.ptp(view.port)
    ):
        reference, port = view.reference.astype(np.float64), view.port.astype(np.float64)
        gain, offset = float(np.vdot(reference, port) / np.vdot(reference, reference)), float(np.mean(port - reference))
        says = f"The port's {view.what} is the reference's"
        if view.agree(reference * gain, port):
            return Finding("constant scale", f"Remove a factor of {gain:.6g}.", f"{says} times {gain:.6g}.")
        if view.agree(reference + offset, port):
            return Finding("constant offset", f"Remove an offset of {offset:.6g}.", f"{says} plus {offset:.6g}.")
        gain, offset = np.polyfit(reference.ravel(), port.ravel(), 1)
        if view.agree(reference * gain + offset, port):
            return Finding("constant scale and offset", "Remove both.", f"{says} times {gain:.6g}, plus {offset:.6g}.")
    return None


def lost_bias(suspect: Suspect) -> Finding | None:
    for view in _comparable(suspect):
        difference = view.port.astype(np.float64) - view.reference
        for axis in (
            axis for axis, length in enumerate(view.reference.shape) if 1 < length <= view.reference.size // 2
        ):
            bias = difference.mean(tuple(set(range(difference.ndim)) - {axis}), keepdims=True)
            if view.agree(view.reference + bias, view.port):
                evidence = f"The error is one constant for each of {bias.size} channels, and goes when they are added."
                return Finding("lost bias", "Give the layer its bias, and check that the bias is loaded.", evidence)
    return None


def branch_weight(suspect: Suspect) -> Finding | None:
    """A residual branch is added with another factor, or not at all."""
    for view in _comparable(suspect):
        difference = view.port.astype(np.float64) - view.reference
        for name, values in suspect.recent():
            for layout in layouts(values.shape, view.reference.shape)[:2] if values.any() and values.size > 2 else ():
                branch = layout.apply(values).astype(np.float64)
                gain = float(np.vdot(branch, difference) / np.vdot(branch, branch))
                if view.agree(view.reference + gain * branch, view.port):
                    evidence = f"The port's {view.what} is the reference's plus {gain:.4g} times {name}."
                    cause = "missing residual" if abs(gain + 1) < 1e-3 else "constant scale"
                    return Finding(cause, f"Check the factor with which {name} is added.", evidence)
    return None
