"""The errors that Portamento raises on purpose."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class PortamentoError(Exception):
    """The command or its input can't be used. The first line is the cause, the rest the next step."""

    def __init__(self, problem: str, *advice: str) -> None:
        super().__init__(problem, *advice)
        self.problem = problem
        self.advice = tuple(line for line in advice if line)

    def __str__(self) -> str:
        return "\n  ".join((self.problem, *self.advice))


class MissingExtra(PortamentoError):
    """A framework that the step needs is not installed."""


class DamagedFile(PortamentoError):
    """A file is of a known format, but its bytes don't hold together."""

    def __init__(self, path: object, cause: str) -> None:
        super().__init__(f"{path} {cause}", "Download or copy it again, and compare its size with the original's.")


class OutOfMemory(PortamentoError, MemoryError):
    """Trouble of ours, which says nothing about the port."""


class OutOfDisk(PortamentoError, OSError):
    """Trouble of ours, too."""


# No framework raises MemoryError. These are the words of torch, oneDNN, onnxruntime, JAX, Paddle and the loader.
_NO_MEMORY = re.compile(
    r"can(no|')t allocate memory|could not create a primitive(?! desc)|failed to allocate|bad_alloc|out of memory"
    r"|resource_?exhausted|failed to map segment",
    re.IGNORECASE,
)


def raise_if_out_of_memory(error: Exception) -> None:
    """Whoever met it first may have caught it, and raised an error of their own."""
    for cause in filter(None, (error, error.__cause__, error.__context__)):
        if isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause)):
            raise MemoryError(first_line(cause)) from error


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        try:
            yield
        except ImportError as error:
            raise_if_out_of_memory(error)
            raise
    except OutOfMemory:
        raise
    except MemoryError as error:
        advice = "Free some memory, or use shorter audio. This says nothing about the port."
        raise OutOfMemory(f"this machine ran out of memory ({first_line(error)})", advice) from error


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__


def some(names: Iterable[object], most: int = 4) -> str:
    """The first few of a list, for a message."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def suggest(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word, list(known), n=1)
    return f"Did you mean {close[0]}?" if close else ""
