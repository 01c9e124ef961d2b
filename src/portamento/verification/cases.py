"""The inputs that both models are run on: several lengths, and a padded batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from portamento.model import Arrays, FrontEnd, Lengths
from portamento.speech.audio import Clip, around_the_peak
from portamento.speech.features import fitted, network_inputs
from portamento.tensors import Array, Shape
from portamento.tensors.dtypes import is_float

PADDED = "padded batch"

# One value for every model, so that traces made apart have the same inputs.
PROBE_EPS = 1e-7
LONGEST_SECONDS = 30
"""Of a case that we make up. Attention's cost grows with the square of it."""


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Arrays
    items: tuple[str, ...] = ()
    """For a padded batch: the case that holds each of its items alone."""
    derived: bool = False
    """Made by us from what the user gave, so a model may rightly not take it."""
    text: str | None = None
    """What is said in it, if that is known."""


def _shorter(length: int) -> int:
    """About 0.6 of it, and odd, so that strides leave a remainder."""
    return int(length * 0.6) | 1


def from_clips(clips: Sequence[Clip], front_end: FrontEnd, least_samples: int) -> list[Case]:
    """Each clip, a shorter cut if all are of one length, and the two shortest lengths as a padded batch."""
    front_end = replace(front_end, normalize_eps=PROBE_EPS)
    named: dict[str, Array] = {}
    for number, clip in enumerate(clips, 1):
        named[f"{clip.name} ({number})" if clip.name in named else clip.name] = clip.samples
    given = set(named)
    if len({samples.size for samples in named.values()}) == 1:
        first = clips[0].samples
        if _shorter(first.size) >= least_samples:
            named[f"{clips[0].name}, cut"] = first[: _shorter(first.size)]
        else:
            named[f"{clips[0].name}, twice"] = np.tile(first, 2)
    cases = [Case(name, network_inputs(front_end, [s]), derived=name not in given) for name, s in named.items()]
    by_length = {samples.size: name for name, samples in named.items()}
    items = tuple(by_length[size] for size in sorted(by_length)[1::-1])
    return [*cases, Case(PADDED, network_inputs(front_end, [named[name] for name in items]), items, True)]


def at_lengths(clips: Sequence[Clip], front_end: FrontEnd, lengths: Lengths) -> list[Case]:
    """For a model that declares its lengths: each clip as it would be fed, and then speech of the extreme lengths."""
    front_end, cases = replace(front_end, normalize_eps=PROBE_EPS), []
    for number, clip in enumerate(clips, 1):
        size = lengths.nearest(clip.samples.size)
        name = f"{clip.name} ({number})" if len(clips) > 1 else clip.name
        name += ", cut" * (size < clip.samples.size) + ", padded" * (size > clip.samples.size)
        text = clip.text if size >= clip.samples.size else None
        cases.append(Case(name, {"audio": fitted(front_end, clip.samples, lengths)}, text=text))
    speech, cap = np.concatenate([clip.samples for clip in clips]), LONGEST_SECONDS * front_end.sample_rate
    odd = (lengths.least + lengths.default) // 2 + 136 | 1
    for size in dict.fromkeys(map(lengths.nearest, (lengths.least, lengths.default, odd, cap))):
        if size <= cap and all(case.inputs["audio"].size != size for case in cases):
            samples = around_the_peak(speech, size)
            cases.append(Case(f"{size:,} samples", network_inputs(front_end, [samples]), derived=True))
    return cases


@dataclass(frozen=True)
class _Timing:
    """Which inputs run along time and on what axis, and which input says how long each item is."""

    axes: dict[str, int]
    length: int
    marker: str | None

    def lengths(self, inputs: Arrays) -> list[int]:
        marker = inputs[str(self.marker)]
        if marker.ndim == 1:
            return list(map(int, marker))
        return list(map(int, (marker == marker[:, :1]).sum(axis=1)))

    def resize(self, inputs: Arrays, length: int) -> Arrays:
        # Running back and forth through the signal gives a longer one with no jump in it.
        turn = np.arange(length) % (2 * self.length)
        index = np.minimum(turn, 2 * self.length - 1 - turn)
        resized = {name: a.take(index, self.axes[name]) if name in self.axes else a for name, a in inputs.items()}
        if self.marker and self.marker not in self.axes:
            resized[self.marker] = np.full_like(inputs[self.marker], length)
        return resized

    def pad(self, long: Arrays, length: int) -> Arrays:
        """A batch of one item twice, the second cut to `length`."""
        batch = {name: np.concatenate([a, a]) if a.shape[:1] == (1,) else a for name, a in long.items()}
        for name, axis in self.axes.items():
            tail = np.moveaxis(batch[name][1], axis - 1, 0)[length:]
            tail[...] = (tail == 0) if name == self.marker else 0
        if self.marker not in self.axes:
            batch[str(self.marker)][1] = length
        return batch


def _is_mask(values: Array, shape: Shape) -> bool:
    if values.shape != shape or not np.isin(values, (0, 1)).all():
        return False
    return bool((np.abs(np.diff(values.astype(int))).sum(axis=1) <= 1).all() and (values[:, 0] == values[0, 0]).all())


def _timings(inputs: Arrays) -> list[_Timing]:
    """The readings of the inputs, likeliest first: an axis that lengths or a mask vouch for, then long axes."""
    main = next((name for name, a in inputs.items() if is_float(a.dtype) and a.ndim > 1), next(iter(inputs)))
    shape, found = inputs[main].shape, []
    for axis in range(len(shape) > 1, len(shape)):
        length = shape[axis]
        others = {name: a for name, a in inputs.items() if name != main and axis}
        counts = [
            name
            for name, a in others.items()
            if a.dtype.kind in "iu" and a.shape == shape[:1] and a.min() > 0 and length // 2 < a.max() <= length
        ]
        markers = counts + [name for name, a in others.items() if _is_mask(a, (shape[0], length))]
        along = {name: a.shape.index(length, 1) for name, a in others.items() if length in a.shape[1:]}
        marker = markers[0] if markers else None
        found.append(_Timing({main: axis} | along, length, marker))
        if set(along) - {marker}:  # another input may have that length by chance
            found.append(_Timing({main: axis} | {n: at for n, at in along.items() if n == marker}, length, marker))
    return sorted((t for t in found if t.length > 3), key=lambda timing: (timing.marker is None, -timing.length))


def _item(inputs: Arrays, index: int, batch: int) -> Arrays:
    return {name: a[index : index + 1] if a.shape[:1] == (batch,) else a for name, a in inputs.items()}


def from_inputs(inputs: Arrays, accepts: Callable[[Arrays], bool]) -> list[Case]:
    """The inputs as given, and whatever other lengths and batches the reference turns out to accept."""
    given = Case("inputs", inputs)
    for timing in _timings(inputs):
        batch = len(inputs[next(iter(timing.axes))])
        lengths = timing.lengths(inputs) if timing.marker else [timing.length]
        if min(lengths) < timing.length:
            alone = [timing.resize(_item(inputs, index, batch), length) for index, length in enumerate(lengths)]
            if all(map(accepts, alone)):
                items = [Case(f"item {index} alone", item, derived=True) for index, item in enumerate(alone)]
                return [*items, replace(given, items=tuple(item.name for item in items))]
            continue
        short, long = _shorter(timing.length), timing.length * 3 // 2
        if not accepts(timing.resize(inputs, short)):
            short = timing.length // 2  # for models that need a multiple of their stride
            if not accepts(timing.resize(inputs, short)):
                continue
        first = _item(inputs, 0, batch)
        cases = [given, Case("shorter", timing.resize(inputs, short), derived=True)]
        extra = [Case("longer", timing.resize(inputs, long), derived=True)]
        if timing.marker:
            alone = [first, timing.resize(first, short)]
            items = [Case(f"item {index} alone", item, derived=True) for index, item in enumerate(alone)]
            padded = Case(PADDED, timing.pad(first, short), tuple(item.name for item in items), True)
            if all(accepts(case.inputs) for case in (*items, padded)):
                cases += [*items, padded]
        else:
            doubled = {
                name: np.concatenate([a, a[::-1]]) if a.shape[:1] == (batch,) else a for name, a in inputs.items()
            }
            extra.append(Case("another batch size", first if batch > 1 else doubled, derived=True))
        return cases + [case for case in extra if accepts(case.inputs)]
    return [given]


def valid_part(padded: Shape, alone: Shape, index: int, batch: int) -> tuple[slice, ...] | None:
    """Where item `index` lies in a layer's padded output, going by that layer's shape when it ran alone."""
    if len(padded) != len(alone) or any(short > long for long, short in zip(padded, alone, strict=True)):
        return None
    axis = next((n for n, lengths in enumerate(zip(padded, alone, strict=True)) if lengths == (batch, 1)), None)
    if axis is None:
        return None
    return tuple(slice(index, index + 1) if n == axis else slice(length) for n, length in enumerate(alone))
