"""A step model as a runner that takes a whole stream."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from portamento.model import PLAIN, Arrays, CannotRun, Layer, Overrides, Runner, Tap
from portamento.model.altered import Altered
from portamento.model.randomness import nudged
from portamento.model.tape import Tape
from portamento.tensors import Array, Tensors
from portamento.verification.recording import OUTPUT, is_output
from portamento.verification.streaming.chunks import Seam, Trim
from portamento.verification.streaming.entrances import Entrance, entrance_of
from portamento.verification.streaming.step import STATE, Carry, Chunk, StepModel, as_returned, by_name

_WHOLE = Trim(0)


@dataclass(frozen=True)
class Joining:
    """What is made of a step model's chunks. A layer with no seam is not heard."""

    seams: Mapping[str, Seam] = field(default_factory=dict)
    trims: Mapping[str, Trim] = field(default_factory=dict)

    def whole(self, name: str, parts: Sequence[Array]) -> Array:
        return self.trims.get(name, _WHOLE).apply(self.seams[name].join(parts))


class Stepped(Altered):
    """Runs its inputs chunk by chunk. A layer keeps its name, and its value is joined along time."""

    def __init__(self, inner: Runner, step: StepModel, joining: Joining) -> None:
        super().__init__(inner)
        self.step, self.joining = step, joining
        self.layers = {**inner.layers, **{STATE + name: Layer("cache") for name in step.state}}
        self._carry: Carry = as_returned
        self._also_heard: frozenset[str] = frozenset()
        self._entrances: dict[str, Entrance] = {}

    @contextmanager
    def carrying(self, carry: Carry, hearing: Collection[str] = ()) -> Iterator[None]:
        """For an experiment: `carry` chooses each chunk's states, and finds the layers of `hearing` in the last."""
        self._carry, self._also_heard = carry, frozenset(hearing)
        try:
            yield
        finally:
            self._carry, self._also_heard = as_returned, frozenset()

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        seams = self.joining.seams
        heard = {name for name in seams if tap and (overrides.only is None or name in overrides.only)}
        heard |= {f"{name}<" for name in overrides.watch & heard}
        values = by_name(self._chunks(inputs, overrides, heard, self._substitutes(inputs, overrides)))
        for name, parts in values.items():
            if not tap or name not in heard or is_output(name):
                continue
            if name in seams:
                tap(name, self.joining.whole(name, parts))
            elif entrance := self._entrance(name.removesuffix("<"), values):
                tap(name, entrance.join(parts))
            if name == overrides.until:
                return {}
        outputs = [name for name in values if is_output(name) and name in seams]
        return {name.removeprefix(OUTPUT): self.joining.whole(name, values[name]) for name in outputs}

    def _entrance(self, layer: str, values: Mapping[str, list[Array]]) -> Entrance | None:
        """A layer that is late has no input that the reference's could be held to."""
        if layer not in values or self.joining.trims.get(layer, _WHOLE).head:
            return None
        entrance = entrance_of(values[f"{layer}<"], values[layer][-1].shape, self.joining.seams[layer])
        if entrance:
            self._entrances[layer] = entrance
        return entrance

    def _substitutes(self, inputs: Arrays, overrides: Overrides) -> dict[str, list[Array]]:
        """Each chunk's part of what a function makes of a whole value. That value takes a run of its own."""
        seams = self.joining.seams
        if unheard := [name for name in overrides.substitute if name not in seams]:
            raise CannotRun(f"{unheard[0]} can't be joined along time")
        done: dict[str, list[Array]] = {}
        for name in (name for name in seams if name in overrides.substitute):
            parts = by_name(self._chunks(inputs, overrides, {name}, done))[name]
            joined, trim = seams[name].join(parts), self.joining.trims.get(name, _WHOLE)
            changed = trim.put(joined, np.asarray(overrides.substitute[name](trim.apply(joined))))
            done[name] = seams[name].split(changed, [part.shape for part in parts])
        return done

    def _chunks(
        self, inputs: Arrays, overrides: Overrides, heard: set[str], substitutes: Mapping[str, list[Array]]
    ) -> list[Chunk]:
        if unseen := [name for name in overrides.feed if name not in self._entrances]:
            raise CannotRun(f"the input of {unseen[0]} can't be cut into chunks")
        count = self.step.cutting.chunks(self.step.cutting.steps(inputs))
        feeds = {name: self._entrances[name].split(values, count) for name, values in overrides.feed.items()}
        heard = heard | self._also_heard
        every_chunk = replace(
            overrides,
            nudge={name: size for name, size in overrides.nudge.items() if not name.startswith(STATE)},
            watch=frozenset(name.removesuffix("<") for name in heard if name.endswith("<")),
            until=None,  # the next chunk needs this one's states
            only=None if overrides.only is None else overrides.only | set(substitutes) | set(overrides.nudge),
            earlier=tuple(map(self.step.first_call, overrides.earlier)),
        )

        def within(index: int) -> Overrides:
            layers = {name: parts[index] for name, parts in substitutes.items() if not name.startswith(STATE)}
            return replace(
                every_chunk,
                feed={name: parts[index] for name, parts in feeds.items()},
                substitute={name: partial(_instead, values) for name, values in layers.items()},
            )

        def carry(chunk: Chunk) -> Arrays:
            states = dict(self._carry(chunk))
            for name in states:
                if STATE + name in substitutes:
                    states[name] = substitutes[STATE + name][chunk.index]
                if STATE + name in overrides.nudge:
                    states[name] = nudged(states[name], overrides.nudge[STATE + name])
            return states

        hears = heard.__contains__ if heard else None
        chunks = []
        for chunk in self.step.run(self._inner, inputs, within, hears, carry):
            # A long stream has no room for every chunk's caches.
            put = {
                name: substitutes[STATE + name][chunk.index] for name in self.step.state if STATE + name in substitutes
            }
            returned = {name: values for name, values in (chunk.returned | put).items() if STATE + name in heard}
            outputs = {name: values for name, values in chunk.outputs.items() if OUTPUT + name in self.joining.seams}
            chunks.append(replace(chunk, given={}, returned=returned, outputs=outputs))
        if not chunks:
            raise CannotRun("the input is shorter than one chunk")
        return chunks

    def declines(self, inputs: Arrays) -> str:
        try:
            call = self.step.first_call(inputs)
        except CannotRun as error:
            return str(error)
        return self._inner.declines(call)

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        raise CannotRun("a stream's operations are not recorded")

    def gradients(self, inputs: Arrays, overrides: Overrides = PLAIN) -> tuple[Arrays, Arrays]:
        raise CannotRun("a stream has no gradients")

    def constants(self, inputs: Arrays) -> Tensors:
        return self._inner.constants(self.step.first_call(inputs))

    def input_names(self, inputs: Arrays) -> dict[str, str]:
        return {name: self.step.names.get(name, name) for name in inputs}


def _instead(values: Array, own: Array) -> Array:
    return values
