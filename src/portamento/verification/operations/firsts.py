"""Of each model's unequal steps, the one that a reader should be shown."""

import numpy as np

from portamento.verification.operations.branch import TapeBranch
from portamento.verification.operations.equals import close


def choose_firsts(reference: TapeBranch, port: TapeBranch, one_framework: bool, share: float) -> None:
    telling = [[index for index in branch.unequal if not _is_blank(branch, index)] for branch in (reference, port)]
    tables = [
        [index for index in steps if not branch.varies(index)]
        for branch, steps in zip((reference, port), telling, strict=True)
    ]
    for branch, steps, own_tables in zip((reference, port), telling, tables, strict=True):
        # An exporter builds masks and tables that the other side has inside one operation.
        if not one_framework and not all(tables):
            steps = [index for index in steps if index not in own_tables] or steps
        branch.first = next(iter(steps or branch.unequal), None)
    if one_framework:
        _back_through_layouts(reference, port, share)


def _is_blank(branch: TapeBranch, index: int) -> bool:
    """Zeros or ones, made to be filled in."""
    values = branch.result(index)
    from_nothing = not branch.varies(index)
    return from_nothing and values is not None and values.size > 1 and bool(np.all(values == values.flat[0]))


def _back_through_layouts(reference: TapeBranch, port: TapeBranch, share: float) -> None:
    """The same call gives two results only if its arguments were laid out in two ways, so go to where they were."""
    while reference.first is not None and port.first is not None:
        a, b = reference.steps[reference.first], port.steps[port.first]
        if a.operation.name != b.operation.name or len(a.reads) != len(b.reads):
            return
        for key, other in zip(a.reads, b.reads, strict=True):
            values, other_values = reference.value(key), port.value(other)
            if values is not None and other_values is not None and not close(values, other_values, share):
                break
        else:
            return
        earlier = _only_rearranges(reference, key, port, share), _only_rearranges(port, other, reference, share)
        if earlier == (None, None):
            return
        reference.first = reference.first if earlier[0] is None else earlier[0]
        port.first = port.first if earlier[1] is None else earlier[1]


def _only_rearranges(branch: TapeBranch, key: int, other: TapeBranch, share: float) -> int | None:
    """The step that made this value, if the other model has it only in another layout."""
    values = branch.value(key)
    if values is None or branch.is_given(key):
        return None
    return None if any(close(values, one, share) for one in other.tape.values.values()) else branch.makers[key]
