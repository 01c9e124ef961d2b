"""Find the branches that a trace on one example holds one side of."""

from collections.abc import Sequence

import numpy as np

from portamento.backends.export import FreeAxis
from portamento.backends.torch.export.hearing.runs import Hearing
from portamento.exporting.axes import Shapes
from portamento.exporting.branches.by_size import SizeBranches
from portamento.exporting.branches.by_value import ValueBranches
from portamento.exporting.branches.dials import dials_of, padding_dials
from portamento.exporting.branches.evidence import Evidence, conditions_in
from portamento.exporting.branches.found import Branches
from portamento.exporting.branches.sweep import MOST_OPERATIONS
from portamento.model import Arrays

_MOST_STARTS = 4
_NOT_HEARD = "The model's code couldn't be followed, so a branch that the verified inputs don't take would be missed."


def find_branches(hearing: Hearing, shapes: Shapes, example: Arrays, axes: Sequence[FreeAxis]) -> Branches:
    traced = hearing.run(example, MOST_OPERATIONS)
    if traced.end != "returned":
        return Branches(notes=[_NOT_HEARD])
    evidence = Evidence(hearing, shapes, axes, _signals(shapes, example), example, traced)
    by_size, by_value = SizeBranches(evidence), ValueBranches(evidence)
    by_value.look_into("", example, traced)
    dials = list(dials_of(shapes, axes, example))
    if any(reading.inputs - evidence.signals for reading in traced.readings):
        dials += padding_dials(shapes, example)
    for dial in dials:
        by_size.look_along("", dial)
    sweeps_left = _MOST_STARTS
    for words, inputs, path in evidence.starts:  # which grows as they are looked into
        by_value.look_into(f"{words}, ", inputs, path)
        if sweeps_left and conditions_in(path) - evidence.asked:
            sweeps_left -= 1
            for dial in dials_of(shapes, axes, inputs):
                by_size.look_along(f"{words}, ", dial)
    return evidence.result


def _signals(shapes: Shapes, example: Arrays) -> set[str]:
    """All but lengths, and the masks that run along time."""
    markers = {length.timing.marker for length in shapes.lengths}
    beside = (name for length in shapes.lengths if length.timing.marker for name in list(length.timing.axes)[1:])
    return set(example) - markers - {name for name in beside if np.isin(example[name], (0, 1)).all()}
