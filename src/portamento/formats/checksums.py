"""Checksums taken as values pass by, so that nothing is read twice for their sake."""

import hashlib
from collections.abc import Iterator, Mapping

from zlib_ng import zlib_ng

from portamento.formats.storage import Stored, as_bytes
from portamento.tensors import Array, Tensor


class Checksummed(Tensor):
    """A tensor that remembers the CRC of its values once they have passed through."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self._tensor = tensor
        self.crc: int | None = None

    @property
    def streams(self) -> bool:
        return self._tensor.streams

    def blocks(self) -> Iterator[Array]:
        crc = 0
        for block in self._tensor.blocks():
            crc = zlib_ng.crc32(as_bytes(block), crc)
            yield block
        self.crc = crc

    def read(self) -> Array:
        values = self._tensor.read()
        if self.crc is None:
            self.crc = zlib_ng.crc32(as_bytes(values.reshape(-1)))
        return values


Checked = Stored | Checksummed


def summed(tensor: Tensor) -> Checked:
    keeps_its_own = isinstance(tensor, Checksummed) or (isinstance(tensor, Stored) and tensor.native)
    return tensor if keeps_its_own else Checksummed(tensor)  # type: ignore[return-value]


def fingerprint(tensors: Mapping[str, Checked]) -> str:
    """Of the names, shapes, dtypes and CRCs of the tensors that were read. It tells models apart; it is no seal."""
    lines = sorted(f"{name} {t.dtype} {t.shape} {t.crc}\n" for name, t in tensors.items() if t.crc is not None)
    return hashlib.sha256("".join(lines).encode("utf-8", "surrogatepass")).hexdigest()
