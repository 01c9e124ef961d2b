"""Work through many tensors on all cores, in bounded memory."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from typing import TypeVar

from portamento import progress
from portamento.tensors.tensor import Array, Streamed, Tensor

Result = TypeVar("Result")

_MOST_THREADS = 16  # past this the disk is the limit, and each thread's blocks only add memory
_SMALL_BYTES = 4 * 2**20


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(
    tensors: Mapping[str, Tensor], work: Callable[[str, Tensor], Result], label: str | None = None
) -> dict[str, Result]:
    """Run `work` on every tensor. Large ones that must be held whole take turns."""
    whole, stopping = threading.Lock(), threading.Event()

    total = sum(tensor.nbytes for tensor in tensors.values())
    with progress.task(label, total) if label else nullcontext(progress.ignore) as advance:

        def run(name: str) -> Result:
            tensor = tensors[name]

            def blocks() -> Iterator[Array]:
                for block in tensor.blocks():
                    if stopping.is_set():
                        raise InterruptedError
                    yield block

            with nullcontext() if tensor.streams or tensor.nbytes < _SMALL_BYTES else whole:
                result = work(name, Streamed(tensor.shape, tensor.dtype, blocks, tensor))
            advance(tensor.nbytes)
            return result

        waiting = iter(list(tensors))
        results: dict[str, Result] = {}

        # A future for each tensor would wake this thread as often, which costs a tenth of a cast's time.
        def run_until_none_is_left() -> None:
            for name in waiting:
                if stopping.is_set():
                    return
                results[name] = run(name)

        threads = min(cores(), _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            try:
                for future in as_completed([pool.submit(run_until_none_is_left) for _ in range(threads)]):
                    future.result()
            finally:
                stopping.set()
        return {name: results[name] for name in tensors}
