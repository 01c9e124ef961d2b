"""A Core ML program as a Runner."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from portamento.backends.coreml.mil.machine import Changes, Machine
from portamento.backends.coreml.tape import operation_of, recorder_of
from portamento.backends.coreml.unrounded import float_constants
from portamento.errors import PortamentoError, some
from portamento.formats.coreml.flow import MOVES
from portamento.formats.coreml.program import (
    RESERVED_SUFFIX,
    CoreMLCheckpoint,
    MilOperation,
    Variable,
    meant,
    numpy_type,
)
from portamento.model import PLAIN, Arrays, CannotRun, Layer, Overrides, Runner, Tap
from portamento.model.declared import DeclaredInput
from portamento.model.randomness import nudged, one_ulp_away
from portamento.model.runner import model_errors, why_not
from portamento.model.tape import Tape
from portamento.tensors import Array, Held, Tensors
from portamento.tensors.dtypes import FLOAT16, DType, as_real, is_float

_SETTINGS = ("epsilon", "alpha", "beta", "mode")


def _as_written(value: Any, dtype: DType) -> Any:
    """A stored scalar as its author would have typed it."""
    if dtype == FLOAT16:
        return meant(value)
    return float(str(dtype.type(value))) if is_float(dtype) else value


def _plain(name: str) -> str:
    """An input or an output is known by the name that it was to have."""
    return name.removesuffix(RESERVED_SUFFIX)


class _AnyShapes(Machine):
    """After a value of another shape has been put in, the shapes that the program declares no longer hold."""

    def stored(self, values: Array, variable: Variable, dtype: DType | None) -> Array:
        return super().stored(values, replace(variable, shape=np.shape(values)), dtype)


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
        self.outputs = {_plain(name): name for name in self.program.outputs}
        """What a run returns, and the variable that holds each."""
        for layer, variable in self._taps.items():
            self._heard.setdefault(variable, []).append(layer)
            leaf = not taps or (self._heard[variable][0] == layer and bool(self.weights_of(layer)))
            kind = steps[self._made[variable][0]].kind
            self.layers[layer] = Layer(kind if leaf else "block", leaf, layer if taps else None)

    def bind(self, inputs: Arrays) -> Arrays:
        """By name, or in the declared order where none of the names is the program's."""
        declared = self.program.inputs
        inputs = {self._own_name(name): as_real(np.asarray(values)) for name, values in inputs.items()}
        if not set(declared) <= set(inputs) and (len(inputs) != len(declared) or set(inputs) & set(declared)):
            raise CannotRun(f"the program takes {some(declared)}, and was given {some(inputs)}")
        named = inputs if set(declared) <= set(inputs) else dict(zip(declared, inputs.values(), strict=True))
        for name, given in declared.items():
            if not np.ndim(named[name]) and given.takes((1,)):  # Core ML has no input without an axis
                named[name] = np.reshape(named[name], 1)
            if not given.takes(np.shape(named[name])):
                raise CannotRun(f"its input {name} takes {given.shapes()}, and was given {np.shape(named[name])}")
        return {name: named[name] for name in declared}

    def _own_name(self, name: str) -> str:
        return name + RESERVED_SUFFIX if name + RESERVED_SUFFIX in self.program.inputs else name

    def declines(self, inputs: Arrays) -> str:
        return why_not(self.bind, inputs)

    def declared_inputs(self) -> dict[str, DeclaredInput]:
        declared = {}
        for name, given in self.program.inputs.items():
            bounds = [(min(lengths), max(lengths)) for lengths in zip(*given.choices, strict=True)] or given.bounds
            shape = tuple(least if least == most else None for least, most in bounds)
            declared[_plain(name)] = DeclaredInput(shape, numpy_type(given.variable.dtype))
        return declared

    def input_names(self, inputs: Arrays) -> dict[str, str]:
        declared = self.program.inputs
        if len(inputs) == len(declared) and declared.keys().isdisjoint(map(self._own_name, inputs)):
            return dict(zip(inputs, map(_plain, declared), strict=True))
        return super().input_names(inputs)

    def constants(self, inputs: Arrays) -> Tensors:
        found = {name: one for name, one in float_constants(self.checkpoint).items() if name not in self.checkpoint}
        varying = self._carried | self.program.drawn()
        wanted = {name for name, (_, out) in self._made.items() if name not in varying and out.dtype.startswith("fp")}
        if not wanted:
            return found
        values = self.entered(inputs, PLAIN)
        for _, operation in self.machine.run(values, PLAIN, {}):
            for name in wanted.intersection(variable.name for variable in operation.outputs):
                found[name] = Held(self._given_out(name, values, PLAIN))
                wanted.remove(name)
            if not wanted:
                break
        return found

    def weights(self) -> Tensors:
        return dict(self.checkpoint.tensors)

    def _arguments(self, layer: str) -> dict[str, Any]:
        return self.machine.steps[self._made[self._taps[layer]][0]].arguments if layer in self._taps else {}

    def weights_of(self, layer: str) -> list[str]:
        given = [name for name in self._arguments(layer).values() if isinstance(name, str)]
        blocks = self.machine.steps[self._made[self._taps[layer]][0]].blocks if layer in self._taps else ()
        inside = dict.fromkeys(name for block in blocks for name in block.captured())
        return [name for name in (*given, *inside) if name in self.checkpoint]

    def scalars_of(self, layer: str) -> Arrays:
        own = {name: self._constants.get(name) for name in self._arguments(layer).values() if isinstance(name, str)}
        return {
            name: one.read() for name, one in own.items() if one is not None and one.size == 1 and is_float(one.dtype)
        }

    def settings(self, layer: str) -> dict[str, Any]:
        given = {key: self._constants.get(name) for key, name in self._arguments(layer).items() if key in _SETTINGS}
        found = {key: (t.read().item(), t.dtype) for key, t in given.items() if t is not None and not t.shape}
        return {key: _as_written(value, dtype) for key, (value, dtype) in found.items()}

    def _entrance(self, layer: str) -> tuple[int, str, str] | None:
        """A layer's place, and the argument and the variable by which its input comes in."""
        given = self._arguments(layer).items() if self.layer(layer).leaf else ()
        carried = {key: name for key, name in given if isinstance(name, str) and name in self._carried}
        key = "x" if "x" in carried else next(iter(carried), None)
        return (self._made[self._taps[layer]][0], key, carried[key]) if key else None

    def entered(self, inputs: Arrays, overrides: Overrides = PLAIN) -> Arrays:
        """The inputs as the machine holds them."""
        declared, bound = self.program.inputs, self.bind(inputs)
        with model_errors(), np.errstate(over="ignore"):
            return {name: self.machine.stored(bound[name], declared[name].variable, overrides.dtype) for name in bound}

    def _given_out(self, name: str, values: Arrays, overrides: Overrides) -> Array:
        """In the type that the program declares, where the machine holds float16 in float32."""
        found = values[name] if name in values else self.machine.constant(name, overrides)
        dtype = numpy_type(self._made[name][1].dtype) if name in self._made else found.dtype
        return found if overrides.dtype and is_float(dtype) else found.astype(dtype, copy=False)

    def _changes(self, overrides: Overrides) -> Changes:
        changes = {self._made[self._taps[layer]][0]: dict(new) for layer, new in overrides.settings.items()}
        for layer, fed in overrides.feed.items():
            if entrance := self._entrance(layer):
                changes.setdefault(entrance[0], {})[entrance[1]] = fed
        return changes

    def _disturb(
        self, operation: MilOperation, values: Arrays, overrides: Overrides, jitter: np.random.Generator | None
    ) -> None:
        for name in (variable.name for variable in operation.outputs if variable.name in self._heard):
            held = values[name].dtype
            # Moves, and arithmetic on whole numbers such as a mask's, come out the same in any order.
            if jitter and operation.kind not in MOVES and (values[name] != np.rint(values[name])).any():
                values[name] = one_ulp_away(self._given_out(name, values, overrides), jitter).astype(held)
            for layer in self._heard[name]:
                if substitute := overrides.substitute.get(layer):
                    given = self._given_out(name, values, overrides)
                    values[name] = np.asarray(substitute(given), given.dtype).astype(held)
                if layer in overrides.nudge:
                    values[name] = nudged(values[name], overrides.nudge[layer])

    @cached_property
    def _any_shapes(self) -> Machine:
        return _AnyShapes(self.program, self._constants, self.checkpoint.path.name)

    def _steps(self, values: Arrays, overrides: Overrides) -> Iterator[tuple[int, MilOperation]]:
        """Pauses after each operation, with its results in `values` as the overrides have them."""
        machine = self._any_shapes if overrides.substitute else self.machine
        jitter = None if overrides.jitter is None else np.random.default_rng(overrides.jitter)
        for index, operation in machine.run(values, overrides, self._changes(overrides)):
            self._disturb(operation, values, overrides, jitter)
            yield index, operation

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        def constant(name: str) -> Array | None:
            return self.machine.constant(name, overrides) if name in self._constants else None

        tape, values = Tape(), self.entered(inputs, overrides)
        ends = {layer: self._made[variable][0] for layer, variable in self._taps.items()}
        last = ends.get(overrides.until or "")
        sealed = {*agreed, *overrides.substitute}
        recorder = recorder_of(tape, self.machine, self.layers, ends, sealed, last, constant)
        recorder.start(values, {self._own_name(own): name for name, own in self.input_names(inputs).items()})
        changes = self._changes(overrides)
        with suppress(CannotRun):
            for index, operation in self._steps(values, overrides):
                recorder.ran(
                    index, values, partial(operation_of, operation, recorder, self._constants, changes.get(index, {}))
                )
                if index == last:
                    break
        return tape

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        values = self.entered(inputs, overrides)
        returned = set(self.outputs.values())
        results = {name: self._given_out(name, values, overrides) for name in returned if name not in self._made}
        entrances = {layer: self._entrance(layer) for layer in overrides.watch}
        watched = {entrance[0]: (layer, entrance[2]) for layer, entrance in entrances.items() if entrance}
        for index, operation in self._steps(values, overrides):
            if tap and index in watched:
                layer, entered = watched[index]
                tap(f"{layer}<", values[entered])
            for name in (variable.name for variable in operation.outputs):
                if name in returned:
                    results[name] = self._given_out(name, values, overrides)
                if tap is None:
                    continue
                for layer in self._heard.get(name, ()):
                    tap(layer, self._given_out(name, values, overrides))
                    if layer == overrides.until:
                        return {}
        return {output: results[name] for output, name in self.outputs.items()}

    def predict(self, inputs: Arrays) -> Arrays:
        """As coremltools' `MLModel.predict`: arrays by name in, and arrays by name out."""
        try:
            found = self.run(inputs)
        except CannotRun as error:
            raise PortamentoError(str(error), "Check the inputs' names and shapes.") from error
        return {self.outputs[name]: values for name, values in found.items()}
