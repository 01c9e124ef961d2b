"""A live model as a list of its layers with weights, in the order that they run in."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from portamento.model import Arrays, Runner
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import is_float
from portamento.verification.matching.names import WEIGHT_NORM, part_of
from portamento.verification.matching.norms import FOLDABLE
from portamento.verification.pairing import kind_of


@dataclass(frozen=True)
class Unit:
    """One layer with weights; or a third of torch's packed attention input, which others keep as a layer."""

    path: str
    kind: str
    parts: dict[str, tuple[str, ...]]
    """Each tensor by its job. Weight norm has two names."""
    size: tuple[tuple[str, int], ...]
    third: int | None = None
    norm: "Unit | None" = None
    """The batch norm that comes next, where the twin may have folded it in."""


def turns(runner: Runner, inputs: Arrays) -> dict[str, int]:
    """Each layer that runs, and its place in the order that they first finish in."""
    ran: dict[str, int] = {}

    def hear(name: str, _: Array) -> None:
        ran.setdefault(name.partition("#")[0], len(ran))

    runner.run(inputs, hear)
    return ran


def units_of(runner: Runner, ran: Mapping[str, int], other: Tensors, done: Collection[str]) -> list[Unit]:
    """`other` are the twin's weights: a linear layer that is three of them wide counts as packed."""
    weights = {name: tensor for name, tensor in runner.weights().items() if name not in done}
    other_sizes = {tensor.size for tensor in other.values()}
    owned: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
    for name in (name for name, tensor in weights.items() if is_float(tensor.dtype)):
        spelled = next(((g, v) for g, v in WEIGHT_NORM if name.endswith((g, v))), None)
        if spelled:
            stem = name.removesuffix(spelled[0]).removesuffix(spelled[1])
            owned[stem[:-1]]["weight"] = (stem + spelled[0], stem + spelled[1])
        else:
            owned[name.rpartition(".")[0]][part_of(name)] = (name,)

    def place(path: str) -> tuple[int, int]:
        """A layer that isn't called itself, such as torch's out_proj, goes with the nearest one that is."""
        owner = path
        while owner and owner not in ran:
            owner = owner.rpartition(".")[0]
        return (ran[owner] if owner else len(ran)), len(path)

    units = []
    for path in sorted(owned, key=place):
        parts, kind = owned[path], kind_of(runner.layer(path).kind)
        shape = sorted(weights[parts["weight"][-1]].shape) if "weight" in parts else []
        wide = kind == "linear" and len(shape) == 2 and shape[1] == 3 * shape[0]
        if "in_proj_weight" in parts or (wide and shape[0] * shape[1] not in other_sizes):
            parts = {part.removeprefix("in_proj_"): names for part, names in parts.items()}
            size = tuple(sorted((part, weights[names[-1]].size // 3) for part, names in parts.items()))
            units += [Unit(f"{path}.{letter}", "linear", parts, size, n) for n, letter in enumerate("qkv")]
        else:
            size = tuple(sorted((part, weights[names[-1]].size) for part, names in parts.items()))
            units.append(Unit(path, kind if runner.layer(path).leaf or kind == "recurrent" else "other", parts, size))
    return units


def count_norms(units: list[Unit]) -> int:
    return sum(unit.kind == "batch norm" for unit in units)


def with_norms_attached(units: list[Unit]) -> list[Unit]:
    """So that a layer and its batch norm look like their fold, which has a bias whether or not the layer had one."""
    attached: list[Unit] = []
    open_to_norm = False
    for unit in units:
        if open_to_norm and unit.kind == "batch norm" and "mean" in unit.parts:
            attached[-1] = replace(attached[-1], norm=unit)
            open_to_norm = False
            continue
        open_to_norm = unit.kind in FOLDABLE and unit.third is None and "weight" in unit.parts
        without_bias = tuple(size for size in unit.size if size[0] != "bias")
        attached.append(replace(unit, size=without_bias) if unit.kind in FOLDABLE else unit)
    return attached
