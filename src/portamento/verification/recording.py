"""Run a model, and keep what its layers give."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Runner, Tap
from portamento.tensors import Array, Tensor, Tensors
from portamento.tensors.dtypes import as_real
from portamento.verification.spool import Spool

OUTPUT, LOSS, GRADIENT = "output/", "loss/", "gradient/"

Layers = Collection[str] | None
"""The layers to hear, by name. None is all of them."""
NO_LAYERS: Layers = frozenset()


def listen(runner: Runner, inputs: Arrays, tap: Tap, overrides: Overrides = PLAIN, layers: Layers = None) -> None:
    """Run a model. `tap` hears each layer in the order that it finishes, and then the outputs."""

    def hear(name: str, values: Array) -> None:
        if layers is None or name in layers:
            tap(name, as_real(values))

    for name, output in runner.run(inputs, hear if layers is None or layers else None, overrides).items():
        tap(OUTPUT + name, as_real(output))


def record(
    runner: Runner, inputs: Arrays, spool: Spool, values: Tensors, overrides: Overrides = PLAIN, layers: Layers = None
) -> Tensors:
    """Fill `values`, which then has what the run got to even if it raises."""
    last: tuple[Array, Tensor] | None = None

    def keep(name: str, output: Array) -> None:
        nonlocal last
        # A block, or a dropout, gives what the layer before it gave.
        if last is None or not _same_bits(last[0], output):
            last = output, spool.keep(output)
        values[name] = last[1]

    listen(runner, inputs, keep, overrides, layers)
    return values


def _same_bits(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype or a.flat[:4].tobytes() != b.flat[:4].tobytes():
        return False
    return a.dtype.kind == "f" and np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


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


def is_within(layer: str, outer: str) -> bool:
    """It is that layer, or one inside it."""
    return layer == outer or layer.startswith(f"{outer.partition('#')[0]}.")


def outputs_of(values: Tensors) -> list[str]:
    return list(filter(is_output, values))


def main_output(values: Tensors) -> str:
    """The first that is more than one number, since a loss may come before the scores."""
    outputs = outputs_of(values)
    return next((name for name in outputs if values[name].shape), outputs[0])
