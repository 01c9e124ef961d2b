"""SIGTERM and SIGHUP unwind the stack as Ctrl-C does, and none of the three cuts a clean-up short."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_KILLS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # the only one that signals reach
        numbers = ()
    before = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def interruptible(then_die: bool) -> Iterator[None]:
    """A signal that would kill at once raises KeyboardInterrupt. With `then_die`, it kills after the unwinding.

    One that the program handles, or that `nohup` ignores, is left so.
    """
    received: list[int] = []

    def interrupt(number: int) -> None:
        received.append(number)
        if len(received) == 1:  # a closing terminal sends several
            raise KeyboardInterrupt

    try:
        with _handled([number for number in _KILLS if signal.getsignal(number) is signal.SIG_DFL], interrupt):
            yield
    finally:
        if received and then_die:
            signal.raise_signal(received[0])


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals that would raise wait until the end."""
    received: list[int] = []
    raising = [number for number in (signal.SIGINT, *_KILLS) if callable(signal.getsignal(number))]
    try:
        with _handled(raising, received.append):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)
