"""The tensors that a live model's own library saves, and loads again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from portamento.backends.tree import ModuleTree
from portamento.tensors import Array, Tensor, Tensors


@dataclass(frozen=True)
class Saved:
    paths: dict[str, str]
    """Each name in a checkpoint, and the model's path to that tensor. Tied weights have one path."""
    computed: list[str]
    """Buffers that the model makes for itself, and doesn't save."""
    opaque: list[str]
    """Names of what it saves in a form of its own, such as packed int8 weights."""


def saved_by(runner: ModuleTree) -> Saved:
    held = runner.tensors(runner.model)
    if not hasattr(runner.model, "state_dict"):
        return Saved({path: path for path in runner.as_saved()}, [], [])
    path_of = {id(tensor): path for path, tensor in held.items()}
    state = runner.model.state_dict(keep_vars=True)
    paths = {name: path_of[id(tensor)] for name, tensor in state.items() if id(tensor) in path_of}
    kept = set(paths.values())
    return Saved(paths, [path for path in held if path not in kept], [name for name in state if name not in paths])


class _OnDemand(Mapping[str, Array]):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, path: str) -> Array:
        return self._tensors[path].read()

    def __contains__(self, path: object) -> bool:
        return path in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def fill(runner: ModuleTree, tensors: Tensors) -> None:
    """One tensor is in memory at a time, beside the model."""
    runner.load(cast(dict[str, Array], _OnDemand(tensors)))
