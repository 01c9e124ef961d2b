"""Match a trained model with its untrained twin, by the order that layers run in and by their types."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import groupby

import numpy as np

from portamento.errors import some
from portamento.model import Arrays, Runner
from portamento.recipes.fusing import holds_channels
from portamento.tensors import Shape, Tensors
from portamento.verification.matching.by_cells import match_cells
from portamento.verification.matching.by_folds import fold_link
from portamento.verification.matching.links import Link, Mapped, Operations
from portamento.verification.matching.names import packing_place
from portamento.verification.matching.namesakes import Namesakes
from portamento.verification.matching.norms import Roles, batch_norms, epsilon_of
from portamento.verification.matching.sequences import aligned
from portamento.verification.matching.tables import match_tables
from portamento.verification.matching.units import Unit, count_norms, turns, units_of, with_norms_attached


def _to_torch(framework: str, kind: str, rank: int) -> tuple[int, ...]:
    """The axes that bring a weight into torch's layout. They come from the layer's type, never from a shape."""
    kernel = tuple(range(rank - 2))
    if kind == "linear" and framework not in ("torch", "mlx"):
        return (1, 0)
    if framework == "mlx" and kind in ("conv", "transposed conv"):
        middle = range(1, rank - 1)
        return (0, rank - 1, *middle) if kind == "conv" else (rank - 1, 0, *middle)
    if framework == "flax" and kind in ("conv", "transposed conv"):
        return (rank - 1, rank - 2, *kernel) if kind == "conv" else (rank - 2, rank - 1, *kernel)
    return tuple(range(rank))


def _layout(kind: str, a: Runner, b: Runner, have: Shape, want: Shape, wide: bool) -> Operations:
    """`wide`: a Flax attention kernel of three axes has its heads last, not first."""
    operations: Operations = {}
    if kind == "linear" and len(have) == 3:
        have = operations["from_shape"] = (have[0], have[1] * have[2]) if wide else (have[0] * have[1], have[2])
    into, back = _to_torch(a.framework, kind, len(have)), np.argsort(_to_torch(b.framework, kind, len(have)))
    order = tuple(into[axis] for axis in back)
    if order != tuple(sorted(order)):
        operations["transpose"] = order
    if kind == "transposed conv" and (a.framework == "flax") != (b.framework == "flax"):
        operations["flip"] = tuple(range(len(have) - 2) if b.framework == "flax" else range(2, len(have)))
    return operations | ({} if tuple(have[axis] for axis in order) == want else {"reshape": want})


def _key(unit: Unit) -> Hashable:
    return (unit.kind, unit.size) if unit.kind != "other" else tuple(sorted(size for _, size in unit.size))


def _out_of_order(in_a: list[Unit], in_b: list[Unit], found: Mapped) -> Iterator[tuple[Unit, Unit]]:
    """Layers that run at another moment in the twin are paired by name."""
    left: dict[Hashable, dict[str, Unit]] = defaultdict(dict)
    for unit in in_b:
        left[_key(unit)][f"{unit.path}."] = unit
    namesakes = {key: Namesakes(units) for key, units in left.items()}
    for unit in in_a:
        if options := left[_key(unit)]:
            other = options.pop(namesakes[_key(unit)].likest(f"{unit.path}.", options.__contains__))
            if options:
                found.ambiguous.append(f"{unit.path} runs out of order, and was paired by name with {other.path}.")
            yield unit, other


def _align(in_a: list[Unit], in_b: list[Unit], found: Mapped) -> list[tuple[Unit, Unit]]:
    places = dict(aligned(list(map(_key, in_a)), list(map(_key, in_b))))
    filled = set(places.values())
    pairs = [(in_a[a], in_b[b]) for a, b in places.items()]
    pairs += _out_of_order(
        [unit for place, unit in enumerate(in_a) if place not in places],
        [unit for place, unit in enumerate(in_b) if place not in filled],
        found,
    )
    # Like layers that run side by side, such as q, k and v, may run in another order in the twin.
    settled: list[tuple[Unit, Unit]] = []
    for _, group in groupby(pairs, lambda pair: (_key(pair[0]), pair[0].path.rpartition(".")[0])):
        sources, targets = map(list, zip(*group, strict=True))
        for label in (
            lambda unit: unit.path.rpartition(".")[2],
            lambda unit: packing_place(unit.path.rpartition(".")[2]),
        ):
            if sorted(map(label, sources)) == sorted(map(label, targets)) and len(set(map(label, sources))) > 1:
                sources, targets = sorted(sources, key=label), sorted(targets, key=label)
                break
        else:
            if len(sources) > 1:
                names = some(f"{a.path} to {b.path}" for a, b in zip(sources, targets, strict=True))
                found.ambiguous.append(f"Layers of one type and size were paired by their order alone: {names}.")
        settled += zip(sources, targets, strict=True)
    return settled


def _packed(shapes: list[Shape], framework: str, part: str) -> tuple[int, Shape]:
    """The axis on which separate q, k and v tensors would be joined, and the shape of the result."""
    axis = int(part == "weight" and framework not in ("torch", "mlx"))
    return axis, (*shapes[0][:axis], 3 * shapes[0][axis], *shapes[0][axis + 1 :])


def match_order(a: Runner, b: Runner, inputs: Arrays) -> Mapped:
    in_a, in_b = a.weights(), b.weights()
    ran_in_a, ran_in_b = turns(a, inputs), turns(b, inputs)
    found = match_cells(a, b, ran_in_a, ran_in_b)
    of_a, of_b = units_of(a, ran_in_a, in_b, found.sources), units_of(b, ran_in_b, in_a, found.targets)
    if count_norms(of_a) > count_norms(of_b):
        of_a, of_b = with_norms_attached(of_a), with_norms_attached(of_b)
    pairs = _align(of_a, of_b, found)
    pairs += [(source.norm, target.norm) for source, target in pairs if source.norm and target.norm]
    thirds: dict[tuple[str, ...], list[tuple[Unit, Unit]]] = defaultdict(list)
    for source, target in pairs:
        packed = source if source.third is not None else target if target.third is not None else None
        if packed:
            thirds[packed.parts["weight"]].append((source, target))
        elif source.norm and not target.norm and (fold := _fold(source, source.norm, target, a, b, in_a, in_b)):
            found.links.append(fold)
        else:
            found.links += _links(source, target, a, b, in_a, in_b, found)
    for group in (group for group in thirds.values() if len(group) == 3):
        group.sort(key=lambda pair: pair[0].third if pair[0].third is not None else pair[1].third or 0)
        for part in group[0][0].parts:
            sources, targets = (tuple(dict.fromkeys(pair[side].parts[part][0] for pair in group)) for side in (0, 1))
            have, want, operations = in_a[sources[0]].shape, in_b[targets[0]].shape, {}
            if len(sources) > 1:
                operations["join"], have = _packed([have], a.framework, part)
            if len(targets) > 1:
                operations["split"], want = _packed([want], b.framework, part)
            kind = "linear" if part == "weight" else "other"
            found.links.append(Link(sources, targets, operations | _layout(kind, a, b, have, want, True)))
    match_tables(a, b, found)
    return found


def _fold(source: Unit, norm: Unit, target: Unit, a: Runner, b: Runner, in_a: Tensors, in_b: Tensors) -> Link | None:
    """None if the twin's layer has no place for the result."""
    if "bias" not in target.parts or len(source.parts["weight"]) > 1 or len(target.parts["weight"]) > 1:
        return None
    roles: Roles = {role: source.parts[role][0] for role in ("weight", "bias") if role in source.parts}
    roles |= batch_norms(names[0] for names in norm.parts.values())[norm.path]
    (weight,), (bias,) = target.parts["weight"], target.parts["bias"]
    have = in_a[roles["weight"]].shape
    axis = _to_torch(a.framework, source.kind, len(have))[1 if source.kind == "transposed conv" else 0]
    if not holds_channels(have, axis, in_a[roles["mean"]].size) or in_b[bias].shape != in_a[roles["mean"]].shape:
        return None
    layout = _layout(source.kind, a, b, have, in_b[weight].shape, False)
    return fold_link(roles, weight, bias, axis, epsilon_of(a, norm.path), layout)


def _links(source: Unit, target: Unit, a: Runner, b: Runner, in_a: Tensors, in_b: Tensors, found: Mapped) -> list[Link]:
    links, free = [], dict(target.parts)
    for part, names in sorted(source.parts.items(), key=lambda item: item[0] not in target.parts):
        options = [part] if part in free else [p for p, n in free.items() if in_b[n[-1]].size == in_a[names[-1]].size]
        if not options:
            continue
        others = free.pop(options[0])
        if len(options) > 1:
            found.ambiguous.append(f"{names[-1]} has several twins of its size, and was paired with {others[-1]}.")
        have, want = in_a[names[-1]].shape, in_b[others[-1]].shape
        how = _layout(source.kind if part == "weight" else "other", a, b, have, want, packing_place(source.path) < 3)
        if source.kind == "other" and len(have) == 2 and have[::-1] == want != have:
            how = {"transpose": (1, 0)}
            found.ambiguous.append(
                f"{names[-1]} belongs to no known layer type, and was transposed to fit {others[-1]}."
            )
        if len(names) == len(others) == 2:
            gains = in_a[names[0]].shape, in_b[others[0]].shape
            links.append(Link(names[:1], others[:1], {"reshape": gains[1]} if gains[0] != gains[1] else {}))
            names, others = names[1:], others[1:]
        elif len(names) == 2:
            how |= {"weight_norm": "fold"}
        elif len(others) == 2:
            how |= {"weight_norm": "unfold", "axis": int(np.argmax(in_b[others[0]].shape))}
        links.append(Link(names, others, how))
    return links
