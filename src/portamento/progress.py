"""Long work reports how far it is here. Nothing is shown unless the command line listens."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[float], None]
Listener = Callable[[str, float | None], AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def ignore(amount: float) -> None:
    """The Advance of a task that nobody watches."""


def task(label: str, total: float | None = None) -> AbstractContextManager[Advance]:
    listener = _listener.get()
    return listener(label, total) if listener else nullcontext(ignore)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
