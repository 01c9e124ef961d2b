"""The port's frames are the reference's, earlier or later."""

from functools import partial

import numpy as np

from portamento.verification.suspect import Finding, Suspect

_FURTHEST = 64


def _is_shifted(nth: int, axis: int, steps: int, suspect: Suspect) -> bool:
    view = suspect.views[nth]
    if view.reference.ndim != view.port.ndim:
        return False
    reference, port = np.moveaxis(view.reference, axis, 0), np.moveaxis(view.port, axis, 0)
    if reference.ndim == 3 and reference.shape[1:] != port.shape[1:]:  # channels last on one side
        port = np.moveaxis(view.port.swapaxes(1, 2), axis, 0)
    a, b = reference[max(-steps, 0) :], port[max(steps, 0) :]
    overlap = min(len(a), len(b))
    return (bool(steps) or len(reference) != len(port) or not view.wrong) and view.agree(a[:overlap], b[:overlap])


def shift_in_time(suspect: Suspect) -> Finding | None:
    for nth, view in enumerate(suspect.views):
        for axis, length in enumerate(view.reference.shape):
            reach = min(length // 3, _FURTHEST)
            for steps in sorted(range(-reach, reach + 1), key=abs):
                if (holds := partial(_is_shifted, nth, axis, steps))(suspect):
                    how = f"{abs(steps)} {'late' if steps > 0 else 'early'}" if steps else "cut to another length"
                    return Finding(
                        "shift in time",
                        "Check the padding on each side (causal, same or valid), and any cropping.",
                        f"Along axis {axis}, the port's {view.what} is the reference's, {how}.",
                        holds=holds,
                    )
    return None
