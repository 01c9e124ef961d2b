"""What an export through a framework's own exporter adds to a conversion's result. The field names are JSON keys."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stop:
    """Why one route was not kept."""

    route: str
    free: list[str]
    """The axes that it was asked to leave free."""
    problem: str
    layer: str = ""
    file: str = ""
    line: int | None = None
    code: str = ""
    """The text of that line."""


@dataclass(frozen=True)
class Length:
    """What the file takes along one axis of its inputs."""

    axis: str
    """`batch`, `samples`, `frames` or `tokens`."""
    least: int
    most: int | None
    """None for no limit. It equals `least` for a fixed length."""
    multiple: int = 1


@dataclass
class Export:
    route: str | None = None
    """The one that was kept."""
    inputs: dict[str, list[int | str]] = field(default_factory=dict)
    """Their shapes, with a free axis by its name."""
    outputs: list[str] = field(default_factory=list)
    state: dict[str, str] = field(default_factory=dict)
    """For a step model: the output that is fed back into each of these inputs."""
    lengths: list[Length] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
