"""Where a run's values are kept: in memory up to a fixed share, and past that on disk, for as long as they are used."""

import tempfile
import weakref
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np

from portamento.errors import OutOfDisk
from portamento.formats.scratch import Scratch
from portamento.formats.storage import Span, Stored, as_bytes
from portamento.room import require_disk
from portamento.tensors import Array, Held, Tensor

MEMORY_BYTES = 256 * 2**20

_ELSEWHERE = "Free some space there, or set TMPDIR to a larger disk. This says nothing about the port."
_ALWAYS_HELD_BYTES = 4096  # a file would take more


class Spool:
    def __init__(self) -> None:
        self._folder = Scratch()
        self._numbers = count()
        self._held_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    @property
    def crowded(self) -> bool:
        return self._held_bytes > MEMORY_BYTES // 4

    def keep(self, values: Array) -> Tensor:
        if self._held_bytes + values.nbytes > MEMORY_BYTES and values.nbytes > _ALWAYS_HELD_BYTES:
            return self._write(values)
        held = Held(values)
        self._held_bytes += values.nbytes
        weakref.finalize(held, self._release, values.nbytes)
        return held

    def _release(self, nbytes: int) -> None:
        self._held_bytes -= nbytes

    def _write(self, values: Array) -> Tensor:
        path = Path(self._folder.name, str(next(self._numbers)))
        try:
            path.write_bytes(as_bytes(np.ascontiguousarray(values).reshape(-1)).data)
        except OSError as error:
            problem = f"the temporary folder {path.parents[1]} has no room for the layers' values ({error.strerror})"
            raise OutOfDisk(problem, _ELSEWHERE) from error
        stored = Stored(Span(path, 0, values.nbytes), values.shape, values.dtype)
        weakref.finalize(stored, path.unlink, missing_ok=True)
        return stored


def require_room_for(nbytes: int) -> None:
    """Before so many bytes of layers are recorded."""
    require_disk(Path(tempfile.gettempdir()), nbytes - MEMORY_BYTES, "keeping the layers' values", _ELSEWHERE)
