"""The lazy tensor, the checkpoint, and dtypes."""

from portamento.tensors.checkpoint import Checkpoint
from portamento.tensors.tensor import BLOCK_BYTES, Array, Computed, Held, Rounded, Shape, Streamed, Tensor, Tensors

__all__ = [
    "BLOCK_BYTES",
    "Array",
    "Checkpoint",
    "Computed",
    "Held",
    "Rounded",
    "Shape",
    "Streamed",
    "Tensor",
    "Tensors",
]
