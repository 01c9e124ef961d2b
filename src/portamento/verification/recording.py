"""Keep a run's layer outputs, on disk once they outgrow a fixed share of memory."""

import tempfile
from pathlib import Path
from typing import Self

import numpy as np

from portamento.formats.storage import Span, Stored, as_bytes
from portamento.model import PLAIN, Arrays, Runner, Overrides
from portamento.tensors import Array, Held, Tensor, Tensors

OUTPUT, LOSS, GRADIENT = "output/", "loss/", "gradient/"

MEMORY_BYTES = 256 * 2**20


class Spool:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="portamento-")
        self._path = Path(self._folder.name, "spool")
        self._held = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def keep(self, values: Array) -> Tensor:
        if self._held + values.nbytes <= MEMORY_BYTES:
            self._held += values.nbytes
            return Held(values)
        with self._path.open("ab") as file:
            span = Span(self._path, file.tell(), values.nbytes)
            file.write(as_bytes(np.ascontiguousarray(values).reshape(-1)).data)
        return Stored(span, values.shape, values.dtype)


def record(runner: Runner, inputs: Arrays, spool: Spool, values: Tensors, overrides: Overrides = PLAIN) -> Tensors:
    """Fill `values` with each layer in the order that it finished, and then with the outputs."""

    def tap(name: str, output: Array) -> None:
        values[name] = spool.keep(output)

    for name, output in runner.run(inputs, tap, overrides).items():
        tap(OUTPUT + name, output)
    return values


def record_gradients(runner: Runner, inputs: Arrays, spool: Spool, overrides: Overrides = PLAIN) -> Tensors:
    losses, gradients = runner.gradients(inputs, overrides)
    named = {LOSS + name: loss for name, loss in losses.items()} | {GRADIENT + n: g for n, g in gradients.items()}
    return {name: spool.keep(values) for name, values in named.items()}


def outputs_of(values: Tensors) -> list[str]:
    return [name for name in values if name.startswith(OUTPUT)]
