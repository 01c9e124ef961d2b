"""A checkpoint's names as a tree, with runs of identical layers folded into one."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from portamento.tensors import Shape, Tensor

_DEEPEST = 24


@dataclass(frozen=True)
class Subtree:
    name: str
    tensors: int
    elements: int
    bytes: int
    dtypes: tuple[str, ...]
    roles: tuple[str, ...]
    repeats: int = 1
    """How many identical layers this stands for. The counts cover them all; `children` are those of one."""
    shape: Shape | None = None
    children: tuple["Subtree", ...] = ()


def components(tensors: Mapping[str, Tensor], roles: Mapping[str, str]) -> list[Subtree]:
    separator = "." if any("." in name for name in tensors) else "/"

    def branch(names: list[str], start: int, depth: int) -> list[Subtree]:
        groups = defaultdict(list)
        for name in names:
            head, dot, _ = name[start:].partition(separator) if depth < _DEEPEST else (name[start:], "", "")
            groups[head, bool(dot)].append(name)
        keys = list(groups)
        if all(head.isdecimal() for head, _ in keys):
            keys.sort(key=lambda key: (len(key[0]), key[0]))

        def build(key: tuple[str, bool]) -> object:
            cut = start + len(key[0])
            inside = frozenset((n[cut:], tensors[n].shape, tensors[n].dtype, roles[n]) for n in groups[key])
            return (key[0].rstrip("0123456789"), inside) if key[0][-1:].isdecimal() else key

        found = []
        for _, run in groupby(keys, build):
            (head, nested), *rest = alike = list(run)
            members = [name for key in alike for name in groups[key]]
            children = branch(groups[head, nested], start + len(head) + 1, depth + 1) if nested else []
            label = f"{head}..{rest[-1][0]}" if rest else head
            shape = None if nested else tensors[members[0]].shape
            if len(children) == 1 and not rest:  # a chain with no fork is one line
                only = children[0]
                label, shape, children, repeats = (
                    f"{label}{separator}{only.name}",
                    only.shape,
                    list(only.children),
                    only.repeats,
                )
            else:
                repeats = len(alike)
            found.append(
                Subtree(
                    label,
                    len(members),
                    sum(tensors[name].size for name in members),
                    sum(tensors[name].nbytes for name in members),
                    tuple(sorted(dtype.name for dtype in {tensors[name].dtype for name in members})),
                    tuple(dict.fromkeys(roles[name] for name in members)),
                    repeats,
                    shape,
                    tuple(children),
                )
            )
        return found

    return branch(list(tensors), 0, 0)
