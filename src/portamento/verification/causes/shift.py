"""The port's frames are the reference's, earlier or later."""

import numpy as np

from portamento.verification.suspect import Finding, Suspect

_FURTHEST = 64


def shift_in_time(suspect: Suspect) -> Finding | None:
    for view in suspect.views:
        if view.ours.ndim != view.theirs.ndim:
            continue
        for axis in range(view.ours.ndim):
            ours, theirs = np.moveaxis(view.ours, axis, 0), np.moveaxis(view.theirs, axis, 0)
            if ours.ndim == 3 and ours.shape[1:] != theirs.shape[1:]:  # channels last on one side
                theirs = np.moveaxis(view.theirs.swapaxes(1, 2), axis, 0)
            reach = min(len(ours) // 3, _FURTHEST)
            for steps in sorted(range(-reach, reach + 1), key=abs) if ours.shape[1:] == theirs.shape[1:] else ():
                a, b = ours[max(-steps, 0) :], theirs[max(steps, 0) :]
                overlap = min(len(a), len(b))
                if (steps or len(ours) != len(theirs)) and view.agree(a[:overlap], b[:overlap]):
                    how = f"{abs(steps)} {'late' if steps > 0 else 'early'}" if steps else "cut to another length"
                    return Finding(
                        "shift in time",
                        "Check the padding on each side (causal, same or valid), and any cropping.",
                        f"Along axis {axis}, the port's {view.what} is the reference's, {how}.",
                    )
    return None
