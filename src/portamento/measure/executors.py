"""Where a corpus is run: local processes or a Dask cluster, both as a `concurrent.futures.Executor`."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

from portamento import extras
from portamento.errors import PortamentoError, first_line

_CONNECT_SECONDS = 10


@contextmanager
def executor(workers: int, scheduler: str | None) -> Iterator[Executor]:
    if scheduler is None:
        # Spawned, since a forked copy of a process with running thread pools can hang.
        pool = (
            ThreadPoolExecutor(1)
            if workers == 1
            else ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        )
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
        return
    distributed = extras.require("distributed", "--scheduler")
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PortamentoError(
            f"no Dask scheduler answers at {scheduler} ({first_line(error)})",
            "Start one with `dask scheduler`, and give its address.",
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=3 * _CONNECT_SECONDS)
        except TimeoutError as error:
            raise PortamentoError(
                f"the scheduler at {scheduler} has no workers", f"Start some: dask worker {scheduler}"
            ) from error
        yield client.get_executor(pure=False)
