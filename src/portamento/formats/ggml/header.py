"""How the file starts, and the types that its tensors can have.

After the header come the mel filters, the tokens, and then tensors up to the end, with no index and no padding.
"""

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

from portamento.tensors import Shape

MAGIC = b"lmgg"
HEADER = struct.Struct("<4s11i")
MARK = MAGIC + rb"(?s:.{48}\xc9\0\0\0|.{8}(?P<width>(?!\0{4}).{4}).{12}(?P=width)|.{0,51}\Z)"
"""Other programs' files have the magic too. Only Whisper's has filters of 201 bins, or states one width twice."""

BLOCKS_VERSION = 2
_VERSION_FACTOR = 1000


@dataclass(frozen=True)
class TensorType:
    name: str
    code: int
    file_code: int
    """In the header of a file whose matrices have this type."""
    block_values: int
    block_bytes: int

    @property
    def quantised(self) -> bool:
        return self.block_values > 1

    @property
    def file_type(self) -> int:
        return self.file_code + (BLOCKS_VERSION * _VERSION_FACTOR if self.quantised else 0)

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) // self.block_values * self.block_bytes


TYPES = {
    kind.name: kind
    for kind in (
        TensorType("float32", 0, 0, 1, 4),
        TensorType("float16", 1, 1, 1, 2),
        TensorType("bfloat16", 30, 24, 1, 2),
        TensorType("q4_0", 2, 2, 32, 18),
        TensorType("q4_1", 3, 3, 32, 20),
        TensorType("q5_0", 6, 8, 32, 22),
        TensorType("q5_1", 7, 9, 32, 24),
        TensorType("q8_0", 8, 7, 32, 34),
        TensorType("q2_k", 10, 10, 256, 84),
        TensorType("q3_k", 11, 11, 256, 110),
        TensorType("q4_k", 12, 12, 256, 144),
        TensorType("q5_k", 13, 13, 256, 176),
        TensorType("q6_k", 14, 14, 256, 210),
    )
}


class Header(NamedTuple):
    """In the file's order, and by whisper.cpp's names."""

    n_vocab: int
    n_audio_ctx: int
    n_audio_state: int
    n_audio_head: int
    n_audio_layer: int
    n_text_ctx: int
    n_text_state: int
    n_text_head: int
    n_text_layer: int
    n_mels: int
    ftype: int

    @property
    def matrix_type(self) -> TensorType | None:
        return next((kind for kind in TYPES.values() if kind.file_code == self.ftype % _VERSION_FACTOR), None)

    @property
    def blocks_version(self) -> int:
        return self.ftype // _VERSION_FACTOR

    @property
    def tensor_count(self) -> int:
        """The file doesn't state it, and nothing else shows that one ends too soon."""
        outside_the_blocks = 11
        return outside_the_blocks + 15 * self.n_audio_layer + 24 * self.n_text_layer
