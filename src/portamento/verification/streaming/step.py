"""A model that takes a stream a step at a time, and its run from zero states."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Runner
from portamento.tensors.dtypes import as_real
from portamento.verification.recording import OUTPUT
from portamento.verification.streaming.chunks import Cutting

STATE = "state/"
"""Before a cache's name, where it is listed among the layers."""


@dataclass(frozen=True)
class Chunk:
    """One call of a step model. Inputs and states have its own names, and a state is named after its input."""

    index: int
    inputs: Arrays
    given: Arrays
    """The states that it got."""
    returned: Arrays
    layers: Arrays
    outputs: Arrays

    @property
    def values(self) -> Arrays:
        """All that it computed, in order."""
        states = {STATE + name: values for name, values in self.returned.items()}
        return self.layers | states | {OUTPUT + name: values for name, values in self.outputs.items()}


Carry = Callable[[Chunk], Arrays]
"""The states that the next chunk gets."""


def as_returned(chunk: Chunk) -> Arrays:
    return chunk.returned


@dataclass(frozen=True)
class StepModel:
    cutting: Cutting
    names: Mapping[str, str]
    """Its own name for each of the stream's inputs that it takes."""
    parameters: Sequence[str]
    """All its inputs, in order."""
    state: Mapping[str, str]
    """The output that is fed back into each of these inputs."""
    zeros: Arrays
    """The first states. One that the model makes for itself is missing."""
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    """Of the states whose batch is free."""

    def start(self, inputs: Arrays) -> Arrays:
        states = dict(self.zeros)
        for name, axis in self.batch_axes.items():
            shape = list(states[name].shape)
            shape[axis] = self.cutting.batch(inputs)
            states[name] = np.zeros(shape, states[name].dtype)
        return states

    def fed(self, chunk: Arrays, states: Arrays) -> Arrays:
        named = {own: chunk[name] for name, own in self.names.items()} | states
        places = {name: place for place, name in enumerate(self.parameters)}
        order = sorted(named, key=lambda name: places.get(name, places.get(name.partition(".")[0], len(places))))
        return {name: named[name] for name in order}

    def first_call(self, inputs: Arrays) -> Arrays:
        chunk = next(self.cutting.cut(inputs), None)
        if chunk is None:
            raise CannotRun("the input is shorter than one chunk")
        return self.fed(chunk, self.start(inputs))

    def run(
        self,
        runner: Runner,
        inputs: Arrays,
        overrides: Callable[[int], Overrides] = lambda index: PLAIN,
        hears: Callable[[str], bool] | None = None,
        carry: Carry = as_returned,
    ) -> Iterator[Chunk]:
        """`hears` says which layers are kept."""
        states = self.start(inputs)
        for index, chunk in enumerate(self.cutting.cut(inputs)):
            layers: Arrays = {}

            def keep(name: str, values: np.ndarray, layers: Arrays = layers) -> None:
                if hears and hears(name):
                    layers[name] = as_real(values)

            try:
                outputs = runner.run(self.fed(chunk, states), keep if hears else None, overrides(index))
            except CannotRun as error:
                raise CannotRun(f"{error} (in chunk {index})") from error
            if missing := [name for name in self.state.values() if name not in outputs]:
                raise CannotRun(f"it returns no {missing[0]} (in chunk {index})")
            returned = {name: outputs[output] for name, output in self.state.items()}
            real = {name: as_real(values) for name, values in outputs.items()}
            done = Chunk(index, self.fed(chunk, {}), states, returned, layers, real)
            yield done
            states = carry(done)


def everything(name: str) -> bool:
    return True


def by_name(chunks: Sequence[Chunk]) -> dict[str, list[np.ndarray]]:
    """Each value that every chunk has, chunk by chunk."""
    values = [chunk.values for chunk in chunks]
    return {name: [one[name] for one in values] for name in values[0] if all(name in one for one in values)}
