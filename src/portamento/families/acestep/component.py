"""What each of the three components says about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from portamento.errors import PortamentoError
from portamento.tensors import Tensor


class Sizes:
    """Reads settings off a component's tensors."""

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        self.tensors, self._prefix = tensors, prefix

    def __call__(self, name: str, axis: int = 0) -> int:
        if name not in self.tensors:
            raise PortamentoError(f"{self._prefix}{name} has no source", "Is the checkpoint truncated, or pruned?")
        shape = self.tensors[name].shape
        if axis >= len(shape) or 0 in shape:
            raise PortamentoError(f"{self._prefix}{name} has the wrong shape, {shape}", "Is it from another model?")
        return shape[axis]

    def count(self, prefix: str) -> int:
        """How many numbered layers are under `prefix`."""
        below = (name[len(prefix) + 1 :].partition(".")[0] for name in self.tensors if name.startswith(f"{prefix}."))
        numbers = [int(part) for part in below if part.isdecimal()]
        return min(max(numbers, default=-1) + 1, len(self.tensors))


def layers(*names: str, parts: tuple[str, ...] = ("weight", "bias")) -> list[str]:
    return [f"{name}.{part}" for name in names for part in parts]


@dataclass(frozen=True)
class Component:
    folder: str
    class_name: str
    mark: str
    """A pattern for names that only this component has."""
    owns: str
    """A pattern for the first part of its names, where it shares its prefix with others."""
    derive: Callable[[Sizes], dict[str, Any]]
    """The settings that shapes decide."""
    defaults: Callable[[dict[str, Any]], dict[str, Any]]
    """The released model's other settings, fitted to the derived ones."""
    names: Callable[[Sizes], list[str]]
    optional: tuple[str, ...] = ()
