"""Two large models take turns in memory: one is unloaded while the other runs, and loaded again when it is needed."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary

from portamento.room import memory_bytes

TOGETHER_BYTES = 6 * 2**30
"""Of weights. Below this, and below half of the machine, loading again would cost more than it saves."""


class Unloadable(Protocol):
    def unload(self) -> None:
        """Free the weights. The next use loads them again."""


@dataclass
class _Turns:
    most_bytes: int
    loaded: WeakKeyDictionary[Unloadable, int] = field(default_factory=WeakKeyDictionary)
    """With the bytes of their weights. The one that was used last comes last."""


_turns: ContextVar[_Turns | None] = ContextVar("turns", default=None)


@contextmanager
def taking_turns() -> Iterator[None]:
    token = _turns.set(_Turns(min(TOGETHER_BYTES, (memory_bytes() or sys.maxsize) // 2)))
    try:
        yield
    finally:
        _turns.reset(token)


def shares_memory() -> bool:
    """Whether another model will want the memory that a run has finished with."""
    return _turns.get() is not None


def make_room(nbytes: int, user: Unloadable | None = None) -> None:
    """Before weights of this size are loaded or used. Others are unloaded until they fit."""
    turns = _turns.get()
    if turns is None:
        return
    if user is not None:
        turns.loaded.pop(user, None)
    freed = False
    for other in list(turns.loaded):
        if sum(turns.loaded.values()) + nbytes > turns.most_bytes and turns.loaded[other] > turns.most_bytes // 16:
            del turns.loaded[other]
            other.unload()
            freed = True
    if freed:
        gc.collect()  # a network's modules refer to each other
        return_freed_memory()
    if user is not None:
        turns.loaded[user] = nbytes


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, which is the size of most weights and layers."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim:
        trim(0)
