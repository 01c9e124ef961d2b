"""The reference of a stream, without the frames that the port doesn't give."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Runner, Tap
from portamento.model.altered import Altered
from portamento.model.tape import Tape
from portamento.tensors import Array, Held, Tensors
from portamento.tensors.dtypes import as_real
from portamento.verification.recording import OUTPUT
from portamento.verification.runs import Replay
from portamento.verification.streaming.chunks import Trim, along


class Trimmed(Altered):
    def __init__(
        self, inner: Runner, inputs: Callable[[Arrays], Arrays], trims: Mapping[str, Trim], hidden: Collection[str]
    ) -> None:
        super().__init__(inner, inputs=inputs)
        self._trims, self._hidden = trims, hidden

    def _trimmed(self, name: str, values: Array) -> Array:
        return self._trims[name].apply(as_real(values)) if self._trims.get(name) else values

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        def hear(name: str, values: Array) -> None:
            if tap and name not in self._hidden:
                tap(name, self._trimmed(name, values))

        def substitute(name: str, values: Array) -> Array:
            changed = overrides.substitute[name](self._trimmed(name, values))
            return self._trims[name].put(values, changed) if self._trims.get(name) else changed

        untrimmed = replace(overrides, substitute={name: partial(substitute, name) for name in overrides.substitute})
        outputs = super().run(inputs, hear if tap else None, untrimmed)
        return {name: self._trimmed(OUTPUT + name, values) for name, values in outputs.items()}

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        if any(self._trims.values()):
            raise CannotRun("the reference's operations give frames that are not compared")
        return super().tape(inputs, agreed, overrides)

    def input_names(self, inputs: Arrays) -> dict[str, str]:
        return {name: name for name in inputs}


def taken(names: Mapping[str, str], axes: Mapping[str, int], silent: int, inputs: Arrays) -> Arrays:
    """The inputs that the reference takes, under its own names, with silence for their first steps."""
    kept = {name: values for name, values in inputs.items() if name in names}
    for name in kept.keys() & axes.keys() if silent else ():
        kept[name] = np.array(kept[name])
        kept[name][along(axes[name], 0, silent)] = 0
    return {names[name]: values for name, values in kept.items()}


def trimmed_trace(trace: Replay, trims: Mapping[str, Trim], hidden: Collection[str]) -> Replay:
    """It stays a trace, with the noise that was stored in it."""

    def trimmed(values: Tensors) -> Tensors:
        kept = {name: tensor for name, tensor in values.items() if name not in hidden}
        return {name: Held(trims[name].apply(one.read())) if trims.get(name) else one for name, one in kept.items()}

    shorter = copy.copy(trace)
    shorter.runs = [replace(run, values=trimmed(run.values)) for run in trace.runs]
    return shorter
