"""What a graph says of one of its inputs."""

from dataclasses import dataclass

from portamento.tensors.dtypes import DType


@dataclass(frozen=True)
class DeclaredInput:
    shape: tuple[int | None, ...]
    """None for a length that is free."""
    dtype: DType
