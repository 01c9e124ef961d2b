"""From where each gate's block comes from, to the rules that put it there."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from portamento.tensors import Tensors
from portamento.verification.matching.blocks import Form, WeightBlock, lines_shape
from portamento.verification.matching.links import Link, Operations

SECOND_BIAS = "a recurrent layer's bias that the source has in its other one, or lacks"

Origins = Mapping[WeightBlock, tuple[WeightBlock, ...]]
"""For each block of some of B's tensors, the blocks of A's that it is the sum of."""


def _groups(origins: Origins) -> list[list[WeightBlock]]:
    """B's blocks, in sets that share no tensor of either side: a tensor can be in only one rule."""
    groups: list[tuple[set[tuple[str, str]], list[WeightBlock]]] = []
    for target, sources in origins.items():
        names = {("b", target.name), *(("a", source.name) for source in sources)}
        joined = [group for group in groups if not names.isdisjoint(group[0])]
        groups = [group for group in groups if names.isdisjoint(group[0])]
        members = [block for _, blocks in joined for block in blocks]
        groups.append((names.union(*(known for known, _ in joined)), [*members, target]))
    return [blocks for _, blocks in groups]


def _axis(form: Form) -> int:
    return int(form == "columns")


def _joinable(names: Sequence[str], tensors: Tensors, axis: int) -> bool:
    return len({(tensors[n].dtype, tensors[n].shape[:axis], tensors[n].shape[axis + 1 :]) for n in names}) == 1


def _link(blocks: Sequence[WeightBlock], origins: Origins, a: Tensors, b: Tensors) -> Link | None:
    targets = tuple(dict.fromkeys(block.name for block in blocks))
    blocks = sorted(blocks, key=lambda block: (targets.index(block.name), block.index))
    taken = [source for block in blocks for source in origins[block]]
    sources = tuple(dict.fromkeys(source.name for source in taken))
    if len({(one.form, one.units) for one in taken}) != 1 or len({one.form for one in blocks}) != 1:
        return None
    have, want, units = taken[0].form, blocks[0].form, blocks[0].units
    if not _joinable(sources, a, _axis(have)) or not _joinable(targets, b, _axis(want)):
        return None

    how: Operations = {"join": _axis(have)} if len(sources) > 1 else {}
    first, last = a[sources[0]], b[targets[0]]
    if len(lines := lines_shape(first.shape, have)) != len(first.shape):
        how["from_shape"] = (-1, *lines[1:])
    counts = [lines_shape(a[name].shape, have)[0] // units for name in sources]
    starts = dict(zip(sources, accumulate(counts, initial=0), strict=False))
    picks = [tuple(starts[source.name] + source.index for source in origins[block]) for block in blocks]
    if picks != [(index,) for index in range(sum(counts))]:
        how |= {"blocks": sum(counts), "pick": picks, "axis": _axis(have)}
    if _axis(have) != _axis(want):
        how["transpose"] = (1, 0)
    if len(lines_shape(last.shape, want)) != len(last.shape):
        how["reshape"] = (-1, *last.shape[1:])
    if first.dtype != last.dtype:
        how["dtype"] = last.dtype.name
    if len(targets) > 1:
        sizes = [b[name].shape[_axis(want)] for name in targets]
        how |= {"split": _axis(want)} | ({"sizes": sizes} if len(set(sizes)) > 1 else {})
    return Link(sources, targets, how)


def links_for(origins: Origins, a: Tensors, b: Tensors) -> Iterator[Link]:
    """`origins` has every block of each tensor of B's that it has any of."""
    for blocks in _groups(origins):
        if any(origins[block] for block in blocks):
            yield from filter(None, [_link(blocks, origins, a, b)])
        else:
            yield zeros(blocks[0].name, b, SECOND_BIAS)


def zeros(name: str, b: Tensors, reason: str) -> Link:
    return Link((), (name,), {"zeros": b[name].shape, "dtype": b[name].dtype.name, "reason": reason})
