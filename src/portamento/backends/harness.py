"""What a family tells a runner about one of its live models."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from portamento.model import Arrays
from portamento.tensors import Array


@dataclass(frozen=True)
class Harness:
    """How to drive a model. The defaults suit one that we know nothing about."""

    description: str = ""
    stand_in: bool = False
    padding_caveat: str = ""
    device: str | None = None
    owned: bool = False
    """The model is ours, so a plain run needs no copy to protect it. If it is a stand-in too, it draws no noise."""
    forward: Callable[..., Any] | None = None
    """Called with the model and the inputs by name, in place of the model itself."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that aren't arrays."""
    layers: Mapping[str, tuple[str, str]] | None = None
    """The modules to tap, by path: the name to give each, and its role. None taps them all."""
    crop: Callable[[str, Array, Arrays], Array] | None = None
    """Removes what the model itself padded: called with a layer's role, its output and the inputs."""
    auxiliary: Collection[str] = frozenset()
    """Outputs that a port may leave out."""
    load: Callable[[], Any] | None = None
    """Gives the same model again, so that it can be unloaded while another runs."""
