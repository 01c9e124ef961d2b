"""The port's frames are the reference's, earlier or later."""

import numpy as np

from portamento.verification.suspect import Finding, Suspect

_FURTHEST = 64


def shift_in_time(suspect: Suspect) -> Finding | None:
    for view in suspect.views:
        if view.reference.ndim != view.port.ndim:
            continue
        for axis in range(view.reference.ndim):
            reference, port = np.moveaxis(view.reference, axis, 0), np.moveaxis(view.port, axis, 0)
            if reference.ndim == 3 and reference.shape[1:] != port.shape[1:]:  # channels last on one side
                port = np.moveaxis(view.port.swapaxes(1, 2), axis, 0)
            reach = min(len(reference) // 3, _FURTHEST)
            for steps in sorted(range(-reach, reach + 1), key=abs) if reference.shape[1:] == port.shape[1:] else ():
                a, b = reference[max(-steps, 0) :], port[max(steps, 0) :]
                overlap = min(len(a), len(b))
                if (steps or len(reference) != len(port)) and view.agree(a[:overlap], b[:overlap]):
                    how = f"{abs(steps)} {'late' if steps > 0 else 'early'}" if steps else "cut to another length"
                    return Finding(
                        "shift in time",
                        "Check the padding on each side (causal, same or valid), and any cropping.",
                        f"Along axis {axis}, the port's {view.what} is the reference's, {how}.",
                    )
    return None
