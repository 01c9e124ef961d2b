"""Where a corpus is run: this process, local processes or a Dask cluster."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

from portamento import extras, progress
from portamento.errors import PortamentoError, first_line

Pool = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[tuple[Any, Any]]]
"""Runs a picklable function on items, and gives each item with its result as they finish."""

_IN_FLIGHT = 256
_POLL_SECONDS = 1
_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 30
_FIRST_WORKER_SECONDS = 30
_NEXT_WORKER_SECONDS = 20
"""Dask starts a new worker in the place of one that died, which takes a few seconds."""


def _here(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    return ((item, work(item)) for item in items)


def _spread(
    pool: Executor, check: Callable[[], None], advice: str, work: Callable[[Any], Any], items: Iterable[Any]
) -> Iterator[tuple[Any, Any]]:
    """`check` raises if the pool can't go on. It is asked whenever no result comes, and after any failure."""
    waiting = iter(items)
    running: dict[Future[Any], Any] = {}
    try:
        while True:
            for item in islice(waiting, _IN_FLIGHT - len(running)):
                running[pool.submit(work, item)] = item
            if not running:
                return
            done = wait(running, _POLL_SECONDS, FIRST_COMPLETED).done
            if not done:
                check()
            for future in sorted(done, key=_has_failed):  # what was finished is kept
                yield running.pop(future), future.result()
    except PortamentoError:
        raise
    except Exception as error:  # a worker died, and each kind of pool has its own word for that
        check()
        raise PortamentoError(f"a worker failed ({first_line(error)})", advice) from error


def _has_failed(future: Future[Any]) -> bool:
    return future.cancelled() or future.exception() is not None


def _follow(lifeline: Connection) -> None:
    """A worker ends when the other end of this pipe is closed, as it is however its owner ends."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the owner answers it
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _processes(workers: int) -> Iterator[Pool]:
    context = multiprocessing.get_context("spawn")  # a forked copy of a process with running thread pools can hang
    lifeline, held = context.Pipe(duplex=False)
    with lifeline, held:
        pool = ProcessPoolExecutor(workers, context, _follow, (lifeline,))
        try:
            yield partial(_spread, pool, lambda: None, "If memory ran out, use fewer --workers.")
        except BaseException:
            held.close()  # a clip may take minutes, and nobody is waiting for it now
            raise
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _silenced(name: str) -> Iterator[None]:
    """A client that loses its scheduler logs tracebacks, where we have a message."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        logger.setLevel(level)


def _count_workers(client: Any, scheduler: str) -> int:
    gone = PortamentoError(f"the Dask scheduler at {scheduler} has stopped answering", "Start it again.")
    if client.status != "running":
        raise gone
    try:
        return len(client.nthreads(callback_timeout=_ANSWER_SECONDS))
    except Exception as error:
        raise gone from error


def _await_workers(client: Any, scheduler: str, seconds: float, problem: str) -> None:
    if _count_workers(client, scheduler):
        return
    deadline = time.monotonic() + seconds
    with progress.task("Waiting for a Dask worker"):
        while not _count_workers(client, scheduler):
            if time.monotonic() > deadline:
                raise PortamentoError(problem, f"Start some: dask worker {scheduler}")
            time.sleep(_POLL_SECONDS / 4)


@contextmanager
def _cluster(scheduler: str) -> Iterator[Pool]:
    distributed = extras.require("distributed", "--scheduler")
    with ExitStack() as stack:
        for name in ("distributed", "distributed.client", "tornado.application", "asyncio"):
            stack.enter_context(_silenced(name))
        try:
            client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise PortamentoError(
                f"no Dask scheduler answers at {scheduler} ({first_line(error)})",
                "Start one with `dask scheduler`, and give its address.",
            ) from error
        try:
            _await_workers(client, scheduler, _FIRST_WORKER_SECONDS, f"the scheduler at {scheduler} has no workers")
            problem = f"every Dask worker of the scheduler at {scheduler} has died or left"
            check = partial(_await_workers, client, scheduler, _NEXT_WORKER_SECONDS, problem)
            yield partial(_spread, client.get_executor(pure=False), check, "The workers' logs say more.")
        finally:
            with suppress(Exception):  # with the scheduler gone, that is all that there is to say
                client.close(timeout=_CONNECT_SECONDS)


def executor(workers: int, scheduler: str | None) -> AbstractContextManager[Pool]:
    if scheduler is not None:
        return _cluster(scheduler)
    return nullcontext(_here) if workers == 1 else _processes(workers)
