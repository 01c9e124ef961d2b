"""The port is in training mode."""

import numpy as np

from portamento.model import Overrides
from portamento.tensors import Array
from portamento.verification.operations.equals import unbroadcast
from portamento.verification.suspect import Finding, Suspect

_DEVIATIONS = 5


def _is_by_chance(kept: Array, chance: float) -> bool:
    """Zeros that are there for another reason, such as padding, are too few for that gain, or only at the ends."""
    draws = unbroadcast(kept).squeeze()  # a dropout may take whole channels or frames
    at_the_ends = draws.ndim == 1 and bool(np.all(np.diff(np.flatnonzero(draws)) == 1))
    return not at_the_ends and draws.mean() - chance <= _DEVIATIONS * np.sqrt(chance * (1 - chance) / draws.size)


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
        if (
            gain > 1.001
            and _is_by_chance(kept, alive.mean() / gain)
            and view.agree(view.reference * kept * gain, view.port)
        ):
            return Finding(
                "training mode",
                "Dropout is still on there: pass it the module's own training flag.",
                f"The port's {view.what} is the reference's under a dropout of {1 - 1 / gain:.2g}.",
            )
    return None
