"""Keep a run's layer outputs, on disk once they outgrow a fixed share of memory."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from portamento.formats.storage import Span, Stored, as_bytes
from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Runner, Tap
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


def as_real(values: Array) -> Array:
    """Complex values get a last axis of (real, imaginary), which is how a graph has to return them."""
    return np.stack([values.real, values.imag], axis=-1) if values.dtype.kind == "c" else values


def listen(runner: Runner, inputs: Arrays, tap: Tap, overrides: Overrides = PLAIN, layers: bool = True) -> None:
    """Run a model. `tap` hears each layer in the order that it finishes, and then the outputs."""

    def hear(name: str, values: Array) -> None:
        tap(name, as_real(values))

    for name, output in runner.run(inputs, hear if layers else None, overrides).items():
        hear(OUTPUT + name, output)


def record(
    runner: Runner, inputs: Arrays, spool: Spool, values: Tensors, overrides: Overrides = PLAIN, layers: bool = True
) -> Tensors:
    """Fill `values`, which then has what the run got to even if it raises."""

    def keep(name: str, output: Array) -> None:
        values[name] = spool.keep(output)

    listen(runner, inputs, keep, overrides, layers)
    return values


def tapped(runner: Runner, inputs: Arrays, names: set[str], overrides: Overrides) -> Arrays:
    """Some values of one run; those that it didn't get to are missing."""
    found: Arrays = {}

    def keep(name: str, values: Array) -> None:
        if name in names:
            found[name] = values

    with suppress(CannotRun):
        listen(runner, inputs, keep, overrides)
    return found


def record_gradients(runner: Runner, inputs: Arrays, spool: Spool, overrides: Overrides = PLAIN) -> Tensors:
    losses, gradients = runner.gradients(inputs, overrides)
    named = {LOSS + name: loss for name, loss in losses.items()} | {GRADIENT + n: g for n, g in gradients.items()}
    return {name: spool.keep(as_real(values)) for name, values in named.items()}


def is_output(name: str) -> bool:
    return name.startswith(OUTPUT)


def outputs_of(values: Tensors) -> list[str]:
    return list(filter(is_output, values))


def main_output(values: Tensors) -> str:
    """The first that is more than one number, since a loss may come before the scores."""
    outputs = outputs_of(values)
    return next((name for name in outputs if values[name].shape), outputs[0])
