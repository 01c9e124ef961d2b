"""A Core ML program as a Runner."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from portamento.errors import PortamentoError, some
from portamento.formats.coreml.program import CoreMLCheckpoint, meant, numpy_type
from portamento.model import PLAIN, Arrays, CannotRun, Layer, Runner, Tap, Overrides
from portamento.model.altered import Altered
from portamento.backends.coreml.mil.machine import Machine
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import FLOAT16, FLOAT32, is_float

_SETTINGS = ("epsilon", "alpha", "beta", "mode")


class MilRunner(Runner):
    framework, stand_in = "mil", True

    def __init__(
        self, checkpoint: CoreMLCheckpoint, device: str | None = None, taps: Mapping[str, str] | None = None
    ) -> None:
        """`taps` give a family's layers and the variable that each ends in. Without, every operation is a layer."""
        if device not in (None, "cpu"):
            raise PortamentoError(f"a Core ML program can't be run on --device {device}", "Use --device cpu.")
        self.description = f"Portamento's Core ML interpreter, on {checkpoint.path.name}"
        self.checkpoint, self.program = checkpoint, checkpoint.program
        self._constants = checkpoint.constants | checkpoint.tensors
        self.machine = Machine(self.program, self._constants, checkpoint.path.name)
        steps, self._carried = self.machine.steps, self.program.carried(*self.program.inputs)
        self._made = {out.name: (index, out) for index, one in enumerate(steps) for out in one.outputs}
        floats = [name for name, (_, out) in self._made.items() if name in self._carried and out.dtype[:2] == "fp"]
        self._taps = dict(taps or zip(floats, floats, strict=True))
        self._heard: dict[str, list[str]] = {}
        self.layers: dict[str, Layer] = {}
        self.outputs = {name: name for name in self.program.outputs}
        """What a run returns, and the variable that holds each."""
        self.intended: Arrays = {}
        """Scalars that float16 has spoilt, as they were meant."""
        for layer, variable in self._taps.items():
            self._heard.setdefault(variable, []).append(layer)
            leaf = not taps or (self._heard[variable][0] == layer and bool(self.weights_of(layer)))
            kind = steps[self._made[variable][0]].kind
            self.layers[layer] = Layer(kind if leaf else "block", leaf, layer if taps else None)

    @property
    def half(self) -> bool:
        return any(variable.dtype == "fp16" for _, variable in self._made.values())

    def unrounded(self, weights: Arrays | None = None) -> Runner:
        """Computing in float32 throughout, and with these weights in place of its own."""
        return Altered(self, Overrides(FLOAT32, self.intended | (weights or {})))

    def bind(self, inputs: Arrays) -> Arrays:
        """By name, or in the declared order where none of the names is the program's."""
        declared = self.program.inputs
        if not set(declared) <= set(inputs) and (len(inputs) != len(declared) or set(inputs) & set(declared)):
            raise CannotRun(f"the program takes {some(declared)}, and was given {some(inputs)}")
        named = inputs if set(declared) <= set(inputs) else dict(zip(declared, inputs.values(), strict=True))
        for name, given in declared.items():
            if not given.takes(np.shape(named[name])):
                raise CannotRun(f"its input {name} takes {given.shapes()}, and was given {np.shape(named[name])}")
        return {name: named[name] for name in declared}

    def declines(self, inputs: Arrays) -> str:
        try:
            self.bind(inputs)
        except CannotRun as error:
            return str(error)
        return ""

    def weights(self) -> Tensors:
        return dict(self.checkpoint.tensors)

    def _arguments(self, layer: str) -> dict[str, Any]:
        return self.machine.steps[self._made[self._taps[layer]][0]].arguments if layer in self._taps else {}

    def weights_of(self, layer: str) -> list[str]:
        return [name for name in self._arguments(layer).values() if isinstance(name, str) and name in self.checkpoint]

    def settings(self, layer: str) -> dict[str, Any]:
        given = {key: self._constants.get(name) for key, name in self._arguments(layer).items() if key in _SETTINGS}
        found = {key: (t.read().item(), t.dtype) for key, t in given.items() if t is not None and not t.shape}
        return {key: meant(value) if dtype == FLOAT16 else value for key, (value, dtype) in found.items()}

    def _entrance(self, layer: str) -> tuple[int, str, str] | None:
        """A layer's place, and the argument and the variable by which its input comes in."""
        given = self._arguments(layer).items() if self.layer(layer).leaf else ()
        carried = {key: name for key, name in given if isinstance(name, str) and name in self._carried}
        key = "x" if "x" in carried else next(iter(carried), None)
        return (self._made[self._taps[layer]][0], key, carried[key]) if key else None

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        def given_out(name: str) -> Array:
            found = values[name] if name in values else self.machine.constant(name, overrides)
            dtype = numpy_type(self._made[name][1].dtype) if name in self._made else found.dtype
            return found if overrides.dtype and is_float(dtype) else found.astype(dtype, copy=False)

        declared, results = self.program.inputs, {}
        values = {n: self.machine.stored(a, declared[n].variable, overrides.dtype) for n, a in self.bind(inputs).items()}
        changes = {self._made[self._taps[layer]][0]: dict(new) for layer, new in overrides.settings.items()}
        for layer, fed in overrides.feed.items():
            if entrance := self._entrance(layer):
                changes.setdefault(entrance[0], {})[entrance[1]] = fed
        watched = {entrance[0]: (layer, entrance[2]) for layer in overrides.watch if (entrance := self._entrance(layer))}
        for index, operation in self.machine.run(values, overrides, changes):
            if tap and index in watched:
                tap(f"{watched[index][0]}<", values[watched[index][1]])
            for variable in operation.outputs:
                if variable.name in self.outputs.values():
                    results[variable.name] = given_out(variable.name)
                for layer in self._heard.get(variable.name, ()) if tap else ():
                    assert tap is not None
                    tap(layer, given_out(variable.name))
                    if layer == overrides.until:
                        return {}
        return {name: results[own] if own in results else given_out(own) for name, own in self.outputs.items()}

    def predict(self, inputs: Arrays) -> Arrays:
        """As coremltools' `MLModel.predict`: arrays by name in, and arrays by name out."""
        try:
            return self.run(inputs)
        except CannotRun as error:
            raise PortamentoError(str(error), "Check the inputs' names and shapes.") from error
