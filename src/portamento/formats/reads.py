"""Which files a command has read.

Python reports every file that it opens, whichever of our modules or another library asked. So a new reader needs to
do nothing to be counted. A file that native code opens, or that is only named, has to be given to `note_read`.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

_read: ContextVar[set[str] | None] = ContextVar("read", default=None)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (read := _read.get()) is None:
        return
    path, _, flags = arguments
    if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_CREAT):
        read.add(os.fsdecode(path))


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)


@contextmanager
def _noting_in(read: set[str] | None) -> Iterator[None]:
    token = _read.set(read)
    try:
        yield
    finally:
        _read.reset(token)


@contextmanager
def noting_reads() -> Iterator[None]:
    _listen()
    with _noting_in(set()):
        yield


@contextmanager
def only_looking() -> Iterator[None]:
    """For opening a file to learn what it is, which doesn't make it an input."""
    with _noting_in(None):
        yield


def note_read(paths: Iterable[str | os.PathLike[str]]) -> None:
    if (read := _read.get()) is not None:
        read.update(os.fspath(path) for path in paths)


def forget_read(path: Path) -> None:
    if read := _read.get():
        place = os.path.realpath(path)
        read -= {name for name in read if name.endswith(path.name) and os.path.realpath(name) == place}


def files_read() -> list[Path]:
    return [Path(name) for name in sorted(_read.get() or ())]
