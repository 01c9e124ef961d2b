"""The lazy tensor, the checkpoint, and dtypes."""

from portamento.tensors.checkpoint import Checkpoint
from portamento.tensors.tensor import BLOCK_BYTES, Array, Computed, Held, Shape, Streamed, Tensor, Tensors

__all__ = ["BLOCK_BYTES", "Array", "Checkpoint", "Computed", "Held", "Shape", "Streamed", "Tensor", "Tensors"]
