"""Cases made from a network's own inputs, of which nothing is known but their shapes and values."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import Arrays, Case, Runner, Variation
from portamento.speech.audio import around_the_peak, bundled_clip
from portamento.tensors import Array
from portamento.tensors.dtypes import is_inexact
from portamento.tensors.size import numeric
from portamento.verification.probe import trying
from portamento.verification.probe.extent import LARGE_BYTES, Extent, as_excerpt, extent_of, lengths_that_fit
from portamento.verification.probe.fixed_padding import marked_timing, padded_in_place
from portamento.verification.probe.states import state_cases
from portamento.verification.spool import require_room_for
from portamento.verification.timing import (
    Timing,
    is_constant,
    is_mask,
    is_waveform,
    item_of,
    main_input,
    shorter,
    timings,
)

GIVEN, PADDED, BATCH, SIGNAL = "inputs", "padded batch", "another batch size", "an added signal"
LONGER = "longer"

_LEAST_EXCERPT = 64  # steps along time


def from_inputs(
    inputs: Arrays, reference: Runner, vary: Collection[Variation], both: Sequence[Runner] | None
) -> list[Case]:
    """The inputs as given, and those variations of them that the reference turns out to take.

    If their layers are large, an excerpt that `both` models take stands in for them. None keeps them whole.
    """
    names = reference.input_names(inputs)
    main = main_input(inputs, names)
    if not is_constant(inputs[main]) or inputs[main].size == 1:
        return _Variations(inputs, main, reference, vary, both).cases()
    # Layers are paired on the first case, which silence can't do.
    first, *rest = _Variations(_with_a_signal(inputs, main, reference), main, reference, vary, both, SIGNAL).cases()
    length = rest[0].length if first.excerpt else first.length
    given = Case(GIVEN, inputs, length=length, extreme=True, outputs_only=first.excerpt)
    return [first, rest[0], given, *rest[1:]] if first.excerpt else [first, given, *rest]


def _with_a_signal(inputs: Arrays, main: str, reference: Runner) -> Arrays:
    values, random = inputs[main], np.random.default_rng(0)
    signals: list[Array]
    if not is_inexact(values.dtype):
        signals = [np.asarray(random.integers(highest, size=values.shape)) for highest in (16, 4, 2)]
    else:
        noise = np.asarray(random.standard_normal(values.shape))
        signals = [noise, np.abs(noise), np.asarray(random.random(values.shape))]
        if is_waveform(values, values.ndim - 1):
            signals.insert(0, around_the_peak(bundled_clip(16_000).samples, values.size).reshape(values.shape))
    for signal in signals:
        if trying.accepts(reference, tried := inputs | {main: signal.astype(values.dtype)}):
            return tried
    if not trying.accepts(reference, inputs):
        return inputs  # and the first run will say what is wrong with them
    raise PortamentoError(
        f"the input {main} is one constant, which proves nothing, and the reference takes no noise in its place",
        "Give inputs with a signal in them, such as real speech or its features.",
    )


class _Variations:
    def __init__(
        self,
        inputs: Arrays,
        main: str,
        reference: Runner,
        vary: Collection[Variation],
        both: Sequence[Runner] | None,
        name: str = GIVEN,
    ) -> None:
        self._given, self._name, self._main = inputs, name, main
        self._reference, self._vary = reference, vary
        self._both = both
        self._accepts = partial(trying.accepts, reference)
        self._names = reference.input_names(inputs)
        self._batch = len(inputs[main]) if inputs[main].ndim > 1 else 0
        self._timing, self._short = self._find_time()
        self._base = self._timing.unpadded(inputs) if self._timing else inputs
        """What is varied. It has no padding, whose frames a port may fill with anything."""
        self._length = self._timing.length if self._timing else 0

    def _find_time(self) -> tuple[Timing | None, int]:
        """The first reading under which the reference takes a shorter input, and that length."""
        for timing in timings(self._given, self._main):
            base = timing.unpadded(self._given)
            # A half is for models that need a multiple of their stride.
            for short in (shorter(timing.length), timing.length // 2):
                if self._accepts(timing.resize(base, short)):
                    return timing, short
            if timing.marker and min(timing.lengths(self._given)) < timing.length and self._items(timing):
                return timing, 0
        return None, 0

    @cached_property
    def _extent(self) -> Extent | None:
        time_first = self._timing is not None and self._timing.axes[self._main] == 0
        return extent_of(self._reference, self._base, 1 if time_first else max(self._batch, 1))

    def cases(self) -> list[Case]:
        both = self._both
        cases = self._within_memory(both)
        if "batch" not in self._vary:
            return cases
        # A trace doesn't know which port it will meet.
        if both and any(case.items and not any(runner.declines(case.inputs) for runner in both) for case in cases):
            return cases
        timing = self._timing or marked_timing(self._given, self._main, self._names)
        padded = padded_in_place(self._given, timing, self._reference) if timing and timing.marker else []
        large = both is not None and self._extent is not None and self._extent.nbytes > LARGE_BYTES
        return cases + [replace(case, length=case.length or self._length, outputs_only=large) for case in padded]

    def _within_memory(self, both: Sequence[Runner] | None) -> list[Case]:
        if both is None or self._extent is None or self._extent.nbytes <= LARGE_BYTES:
            return self._all_cases()
        if (excerpt := self._excerpt(self._extent, both)) is None:
            require_room_for(self._extent.nbytes)
            return self._all_cases()
        part = _Variations(excerpt, self._main, self._reference, self._vary, both, self._name)
        first, *variations = part._all_cases()
        # Only a longer input shows a table or a mask that ends at the given length.
        longer = self._longer() if "length" in self._vary else []
        large = [
            replace(case, length=case.length or self._length, outputs_only=True)
            for case in (*self._as_given(), *longer)
        ]
        names = {case.name for case in large}
        others = [case for case in variations if case.name not in names and not names & set(case.items)]
        if part._extent and part._extent.calls < self._extent.calls:
            # Layers are paired on the first case, and an excerpt lacks the later calls of a loop over chunks.
            require_room_for(self._extent.nbytes)
            return [*(replace(case, outputs_only=case.name == LONGER) for case in large), *others]
        return [as_excerpt(first, self._name), *large, *others]

    def _excerpt(self, extent: Extent, both: Sequence[Runner]) -> Arrays | None:
        if not self._timing or not self._short:
            return None
        wanted = max(lengths_that_fit(extent, self._length)[1], _LEAST_EXCERPT)
        # A power of two of the length is for models that need a multiple of their stride.
        halved = self._length >> (self._length // wanted).bit_length()
        for length in (length for length in (wanted, halved) if _LEAST_EXCERPT // 2 <= length < self._length // 2):
            excerpt = self._timing.resize(self._from_before_the_peak(self._timing, length // 2), length)
            declined = any(runner.declines(excerpt) for runner in both)
            if not declined and not is_constant(excerpt[self._main]) and self._accepts(excerpt):
                return excerpt
        return None

    def _from_before_the_peak(self, timing: Timing, steps: int) -> Arrays:
        """The start may be silence, on which no variation shows anything."""
        main = self._base[self._main]
        peak = np.unravel_index(np.abs(numeric(main)).argmax(), main.shape)[timing.axes[self._main]]
        start = int(np.clip(peak - steps, 0, self._length - 2 * steps - 1))
        signals = {name: axis for name, axis in timing.axes.items() if is_inexact(self._base[name].dtype)}
        return self._base | {name: np.roll(self._base[name], -start, axis) for name, axis in signals.items()}

    def _all_cases(self) -> list[Case]:
        cases = self._as_given()
        makers: dict[Variation, Callable[[], Iterable[Case]]] = {
            "length": self._lengths,
            "batch": self._batches,
            "state": partial(state_cases, self._base, self._main, self._reference),
            "level": self._levels,
            "repeat": self._repeats,
        }
        for variation, make in makers.items():
            cases += make() if variation in self._vary else []
        if "length" in self._vary:
            cases += self._long()
        return [replace(case, length=case.length or self._length) for case in cases]

    def _items(self, timing: Timing) -> list[Case]:
        lengths = timing.lengths(self._given)
        items = [
            Case(f"item {index} alone", timing.resize(item_of(self._given, index, len(lengths)), n), length=n)
            for index, n in enumerate(lengths)
        ]
        return items if all(self._accepts(item.inputs) for item in items) else []

    def _as_given(self) -> list[Case]:
        given = Case(self._name, self._given)
        if self._base is self._given or not self._timing:
            return [given]
        alone = "batch" not in self._vary
        items = [replace(item, variation="batch", reference_only=alone) for item in self._items(self._timing)]
        return [*items, replace(given, items=tuple(item.name for item in items))]

    def _lengths(self) -> Iterator[Case]:
        if not self._timing or not self._short:
            return
        yield Case("shorter", self._timing.resize(self._base, self._short), variation="length", length=self._short)
        yield from self._longer()

    def _longer(self) -> Iterator[Case]:
        long = self._length * 3 // 2
        if self._timing and self._accepts(longer := self._timing.resize(self._base, long)):
            yield Case(LONGER, longer, variation="length", length=long)

    def _long(self) -> Iterator[Case]:
        if not self._timing or not self._short:
            return
        axis = self._timing.axes[self._main]
        most = trying.LONGEST_SAMPLES if is_waveform(self._base[self._main], axis) else trying.LONGEST_FRAMES
        resized = partial(self._timing.resize, self._base)
        if length := trying.longest_cheap(self._reference, resized, self._length, self._extent, most):
            yield Case(trying.LONG, resized(length), variation="length", extreme=True, length=length)

    def _other(self, inputs: Arrays) -> Arrays:
        """The same shapes, with another signal: backwards, and at another level."""
        main = inputs[self._main]
        axis = self._timing.axes[self._main] if self._timing else int(np.argmax(main.shape or (1,)))
        other: Array = np.flip(main, axis) if main.ndim else main
        if is_inexact(main.dtype):
            other = (numeric(other) * 0.4).astype(main.dtype)
        return inputs | {self._main: np.array(other, order="C")}

    def _batches(self) -> Iterator[Case]:
        if self._timing and self._timing.marker and self._short and self._base is self._given:
            yield from self._padded(self._timing)
        main = self._base[self._main]
        time_first = self._timing is not None and self._timing.axes[self._main] == 0
        axis = int(time_first)
        if main.ndim < 2 + time_first:
            return
        batch = main.shape[axis]
        # A recurrent state has its batch on axis 1, behind its layers.
        for states_axis in (0, 1):
            axes = {
                name: axis if name == self._main else states_axis if a.ndim > 2 else 0 for name, a in self._base.items()
            }
            axes = {name: at for name, at in axes.items() if self._base[name].shape[at : at + 1] == (batch,)}
            first = {name: a.take([0], axes[name]) if name in axes else a for name, a in self._base.items()}
            other = self._other(first)
            two = {
                name: np.concatenate([a, other[name]], axes[name]) if name in axes else a for name, a in first.items()
            }
            if self._accepts(first if batch > 1 else two):
                if batch > 1:
                    yield Case(BATCH, first, variation="batch", extreme=True)
                if batch == 1 or self._accepts(two):  # the given items may all be of one level
                    yield Case("a batch of different items", two, variation="batch", extreme=True)
                return

    def _padded(self, timing: Timing) -> Iterator[Case]:
        first = item_of(self._base, 0, self._batch)
        second = self._other(first)
        items = [
            Case("item 0 alone", first, variation="batch"),
            Case("item 1 alone", timing.resize(second, self._short), variation="batch", length=self._short),
        ]
        padded = Case(PADDED, timing.pad(first, second, self._short), tuple(item.name for item in items), "batch")
        if all(self._accepts(case.inputs) for case in (*items, padded)):
            yield from (*items, padded)

    def _levels(self) -> Iterator[Case]:
        main = self._base[self._main]
        signals = [
            name
            for name, a in self._base.items()
            if is_inexact(a.dtype) and a.shape == main.shape and not is_mask(self._names.get(name, name), a)
        ]
        gains = {trying.SILENCE: 0.0, trying.QUIET: trying.QUIET_GAIN, trying.LOUD: trying.loud_gain(main)}
        for name, gain in gains.items() if signals else ():
            # Adding zero turns -0 into 0, which an angle or a sign tells apart.
            scaled = {one: (numeric(self._base[one]) * gain + 0).astype(self._base[one].dtype) for one in signals}
            yield Case(name, self._base | scaled, variation="level", extreme=True)

    def _repeats(self) -> Iterator[Case]:
        earlier = [self._other(self._base)]
        if self._timing and self._short and "length" in self._vary:  # a table or a mask may be cached by its first call
            short = self._timing.resize(self._base, self._short)
            if not any(runner.declines(short) for runner in self._both or ()):
                earlier.insert(0, short)
        yield Case(trying.SECOND_CALL, self._base, variation="repeat", earlier=tuple(earlier), extreme=True)
