"""The port is in training mode."""

import numpy as np

from portamento.model import Overrides
from portamento.verification.suspect import Finding, Suspect

_DEVIATIONS = 30  # a dropout of whole channels or frames makes far fewer draws than there are values


def training_mode(suspect: Suspect) -> Finding | None:
    if suspect.port.training and suspect.mends(Overrides(evaluate=True)):
        return Finding("training mode", "Call .eval() on the port.", "In evaluation mode the error goes.")
    for view in suspect.views:
        if view.reference.shape != view.port.shape:
            continue
        alive, kept = view.reference != 0, view.port != 0
        if not 0 < kept[alive].sum() < alive.sum():
            continue
        gain = float(np.median(view.port[kept & alive] / view.reference[kept & alive]))
        # Zeros that are there for another reason, such as padding, are too few or too many for that gain.
        share, chance = kept[alive].mean(), 1 / max(gain, 1)
        as_a_dropout = abs(share - chance) <= _DEVIATIONS * np.sqrt(chance * (1 - chance) / alive.sum())
        if gain > 1.001 and as_a_dropout and view.agree(view.reference * kept * gain, view.port):
            return Finding(
                "training mode",
                "Dropout is still on there: pass it the module's own training flag.",
                f"The port's {view.what} is the reference's under a dropout of {1 - 1 / gain:.2g}.",
            )
    return None
