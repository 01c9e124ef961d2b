"""Match two sets of weights by their values, whatever their names and layouts.

A tensor's signature is two sums of its bit patterns. No transpose changes it, and the signatures of the parts
of a tensor add up to that of the whole, so candidates are looked up and never searched for.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np

from portamento.errors import some
from portamento.tensors import Array, Tensor, ops
from portamento.tensors.dtypes import FLOAT32, DType, is_float, is_half
from portamento.tensors.parallel import for_each
from portamento.verification.matching.links import Link, Mapped, Operations, arrangements
from portamento.verification.matching.names import SAME_NUMBERS, WEIGHT_NORM, packing_place, resemblance
from portamento.verification.matching.namesakes import LIKENESSES, Namesakes
from portamento.verification.matching.nearby import Nearby, tolerance_for

Signature = tuple[int, int, int]
Hint = Callable[[str, str], float]

_WRAP = 2**64
_MOST_PARTS = 16


def _bits(values: Array, precision: DType) -> Array:
    if is_float(values.dtype):
        with np.errstate(over="ignore"):
            values = values.astype(FLOAT32, copy=False).astype(precision, copy=False).astype(FLOAT32, copy=False)
        return values.view(np.uint32).astype(np.uint64)
    return (np.abs(values) if values.dtype.kind == "c" else values).astype(np.int64).view(np.uint64)


def _signature(tensor: Tensor, precision: DType) -> Signature:
    first = second = 0
    for block in tensor.blocks():
        bits = _bits(block, precision)
        first, second = first + int(bits.sum()), second + int(np.einsum("i,i", bits, bits))
    return tensor.size, first % _WRAP, second % _WRAP


class _Shelf:
    """Tensors of equal values, of which those still in `free` may become parts of a larger one."""

    def __init__(self, names: list[str], free: Mapping[str, Tensor]) -> None:
        self._names, self._free = names, free

    @cached_property
    def _by_place(self) -> list[Namesakes]:
        places = defaultdict(list)
        for name in self._names:
            places[packing_place(name)].append(name)
        return list(map(Namesakes, places.values()))

    def shortlist(self, whole: str, used: list[str]) -> list[str]:
        """The best parts for `whole` are among these, and there are several if there is a choice."""
        found = []
        for namesakes in self._by_place:
            free = namesakes.shortlist(whole, self._free.__contains__, count=len(used) + 2)
            found += [name for name in free if name not in used]
        return found


class _Matcher:
    def __init__(self, a: Mapping[str, Tensor], b: Mapping[str, Tensor], hint: Hint | None) -> None:
        self.a, self.b, self.hint, self.found = dict(a), dict(b), hint, Mapped()
        self._all_a = dict(a)

    def link(self, sources: list[str], targets: list[str], operations: Operations) -> None:
        in_a, in_b = self._all_a[sources[-1]].dtype, self.b[targets[-1]].dtype
        cast = {"dtype": in_b.name} if in_a != in_b and is_float(in_b) else {}
        self.found.links.append(Link(tuple(sources), tuple(targets), operations | cast))
        for side, names in ((self.a, sources), (self.b, targets)):
            for name in names:
                side.pop(name, None)

    def fit(self, source: Array, target: Array, name: str, tolerance: float = 0.0) -> Operations | None:
        if is_float(source.dtype) != is_float(target.dtype):
            return None
        with np.errstate(over="ignore"):
            rounded = source.astype(FLOAT32) if is_float(source.dtype) and source.dtype != target.dtype else source
            options = arrangements(rounded.astype(target.dtype, copy=False), target, tolerance)
        best = next(options, None)
        square = target.ndim == 2 and len(target) == target.shape[1] > 1
        if best is not None and square and np.ptp(target) and np.array_equal(target, target.T):
            self.found.ambiguous.append(f"{name} is symmetric, so its values can't show a transpose. None was written.")
        return best

    def index(self, side: Mapping[str, Tensor], precision: DType) -> dict[Signature, list[str]]:
        found = defaultdict(list)
        for name, signature in for_each(side, lambda _, t: _signature(t, precision), "Reading weights").items():
            found[signature].append(name)
        return found

    def weight_norms(self, side: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
        for gain, direction in WEIGHT_NORM:
            for name in [name for name in side if name.endswith(gain)]:
                if name.removesuffix(gain) + direction in side:
                    yield name, name.removesuffix(gain) + direction

    def folded(self) -> None:
        """Weight norm that one side has in two tensors, and the other in one."""
        for side, other in ((self.a, self.b), (self.b, self.a)):
            normed = {name for pair in self.weight_norms(other) for name in pair}
            nearby = Nearby({name: tensor for name, tensor in other.items() if name not in normed})
            for gain, direction in list(self.weight_norms(side)):
                try:
                    weight = ops.fold_weight_norm(side[gain], side[direction])
                except ValueError:
                    continue
                if weight.size not in nearby.sizes:
                    continue
                values = weight.read()
                alike = [name for name in nearby.candidates(weight, values) if name in other]
                for name in sorted(alike, key=lambda name: -resemblance(direction, name)):
                    tolerance = tolerance_for(weight, other[name].dtype)
                    if side is self.a and (how := self.fit(values, other[name].read(), name, tolerance)) is not None:
                        self.link([gain, direction], [name], {"weight_norm": "fold"} | how)
                        break
                    if side is self.b and (how := self.fit(other[name].read(), values, name, tolerance)) is not None:
                        axis = int(np.argmax(side[gain].shape or (1,)))
                        self.link([name], [gain, direction], how | {"weight_norm": "unfold", "axis": axis})
                        break

    def whole(self, in_a: dict[Signature, list[str]], in_b: dict[Signature, list[str]]) -> None:
        for signature in (signature for signature in in_a if signature in in_b):
            sources, targets = in_a[signature], in_b[signature]
            chosen = []
            for source, target in self._likest_first(sources, targets):
                if source in self.a and target in self.b:
                    how = self.fit(self.a[source].read(), self.b[target].read(), target)
                    if how is not None:
                        self.link([source], [target], how)
                        chosen.append((source, target))
            if chosen and len(sources) == 1:
                self._tied(chosen[0], [target for target in targets if target in self.b])
            if chosen and len(sources) > 1 and any(source != target for source, target in chosen):
                pairs = some((f"{source} to {target}" for source, target in chosen), 3)
                self.found.ambiguous.append(
                    f"{len(sources)} tensors have the same values, and were paired by name: {pairs}."
                )

    def _likest_first(self, sources: list[str], targets: list[str]) -> Iterator[tuple[str, str]]:
        """Pairs of names, the most alike first. Those with a name that has been linked since may be left out."""
        if len(sources) == len(targets) == 1:
            yield sources[0], targets[0]
            return
        namesakes, hint = Namesakes(targets), self.hint
        scored = []
        for source in sources:
            hinted = {target: score for target in targets if (score := hint(source, target))} if hint else {}
            for target in namesakes.in_order({*hinted, *namesakes.numbered_like(source)}):
                score = hinted.get(target, 0.0) + resemblance(source, target) + 9 * (source == target)
                if score > SAME_NUMBERS:
                    scored.append((score, source, target))
        scored.sort(key=lambda item: -item[0])
        yield from ((source, target) for _, source, target in scored)
        for likeness in LIKENESSES:
            for source in sources:
                for target in namesakes.sharing(likeness, source, self.b.__contains__):
                    if source not in self.a:
                        break
                    yield source, target

    def _tied(self, first: tuple[str, str], others: list[str]) -> None:
        """One tensor that fills several."""
        link, values = self.found.links[-1], self._all_a[first[0]].read()
        plain = {key: value for key, value in link.operations.items() if key != "dtype"}
        if others := [
            name for name in others if np.ptp(values) and self.fit(values, self.b[name].read(), name) == plain
        ]:
            self.found.links[-1] = Link(link.sources, (*link.targets, *others), link.operations | {"repeat": True})
            for name in others:
                del self.b[name]

    def packed(self, index: dict[Signature, list[str]], precision: DType, splitting: bool) -> None:
        """Tensors that are several of the other side's, end to end along one axis."""
        wholes, parts = (self.a, self.b) if splitting else (self.b, self.a)
        all_sizes = sorted({tensor.size for tensor in parts.values()} - {0})
        shelves = {signature: _Shelf(names, parts) for signature, names in index.items()}
        for name in list(wholes):
            sizes = all_sizes[: bisect_left(all_sizes, wholes[name].size)]
            values = wholes[name].read() if sizes and parts else np.zeros(())
            for axis in range(values.ndim):
                pieces = self._pieces(name, values, axis, sizes, shelves, precision)
                if pieces and self._join(name, values, pieces, splitting):
                    break

    def _pieces(
        self, name: str, values: Array, axis: int, sizes: list[int], shelves: dict[Signature, _Shelf], precision: DType
    ) -> list[str]:
        bits = np.moveaxis(_bits(values, precision), axis, 0).reshape(values.shape[axis], -1)
        sums = [
            np.r_[np.uint64(0), row.cumsum()].tolist() for row in (bits.sum(axis=1), np.einsum("ij,ij->i", bits, bits))
        ]
        width, start, doubtful = bits.shape[1], 0, False
        pieces: list[str] = []
        while start < len(bits) and len(pieces) < _MOST_PARTS:
            for stop in (
                start + size // width for size in sizes if size % width == 0 and start + size // width <= len(bits)
            ):
                first, second = ((row[stop] - row[start]) % _WRAP for row in sums)
                shelf = shelves.get(((stop - start) * width, first, second))
                if free := shelf.shortlist(name, pieces) if shelf else []:
                    # Equal parts, such as zero biases, are taken in the order q, k, v.
                    pieces.append(min(free, key=lambda n: (-resemblance(name, n) // 1.5, packing_place(n))))
                    start, doubtful = stop, doubtful or len(free) > 1
                    break
            else:
                return []
        if start == len(bits) and doubtful:
            self.found.ambiguous.append(
                f"Parts of {name} have equal values, and were put in order by name: {some(pieces)}."
            )
        return pieces if start == len(bits) else []

    def _join(self, name: str, values: Array, pieces: list[str], splitting: bool) -> bool:
        parts = [(self.b if splitting else self.a)[piece] for piece in pieces]
        for axis in range(len(parts[0].shape)):
            try:
                joined = ops.join(parts, axis).read()
            except ValueError:
                continue
            sizes = [part.shape[axis] for part in parts]
            uneven = {"sizes": sizes} if len(set(sizes)) > 1 else {}
            if splitting and (how := self.fit(values, joined, name)) is not None:
                self.link([name], pieces, how | {"split": axis} | uneven)
                return True
            if not splitting and (how := self.fit(joined, values, name)) is not None:
                self.link(pieces, [name], {"join": axis} | uneven | how)
                return True
        return False


def match_values(a: Mapping[str, Tensor], b: Mapping[str, Tensor], hint: Hint | None = None) -> Mapped:
    """`hint` scores a pair of names, from 0 up, for choosing among tensors of equal values."""
    matcher = _Matcher(a, b, hint)
    matcher.folded()
    for precision in (FLOAT32, *{tensor.dtype for tensor in b.values() if is_half(tensor.dtype)}):
        if matcher.a and matcher.b:
            in_a, in_b = matcher.index(matcher.a, precision), matcher.index(matcher.b, precision)
            matcher.whole(in_a, in_b)
            matcher.packed(in_b, precision, splitting=True)
            matcher.packed(in_a, precision, splitting=False)
    return matcher.found
