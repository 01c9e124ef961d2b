"""The ways in which an input might be cut for a step model, the likeliest first."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from portamento.errors import PortamentoError
from portamento.tensors import Shape
from portamento.verification.streaming.chunks import Cutting
from portamento.verification.streams import LEAST_CHUNKS

Declared = tuple[int | None, ...]
Sizes = Callable[[int], Sequence[int]]
"""The size of each of the reference's outputs, on an input of so many steps. Empty if it takes none that long."""

_FRAMES = (4, 8, 16, 6, 12, 10, 32, 2, 1, 3, 5, 64)
_SAMPLES = (512, 480, 320, 256, 160, 640, 1024, 1280, 1920, 128, 64)
_LEAST_SAMPLES = 128
MEASURED_CHUNKS = 16


def axes_for(shape: Shape, declared: Declared | None) -> list[tuple[int, bool]]:
    """Where time may run in the input, and whether the step's own has no such axis."""
    # A first axis that is no longer than the second is a batch.
    batch = len(shape) > 1 and shape[0] <= shape[1]
    axes = sorted(range(len(shape)), key=lambda axis: (batch and axis == 0, -shape[axis]))
    if declared is None:
        return [(axis, squeezed) for squeezed in (False, True) for axis in axes]
    if len(declared) == len(shape) - 1:
        found = [(axis, True) for axis in axes if not _misfits(shape[:axis] + shape[axis + 1 :], declared)]
    elif len(declared) != len(shape) or len(_misfits(shape, declared)) > 1:
        found = []
    else:
        axes.sort(key=lambda axis: (batch and axis == 0, _fixed_length(declared, axis)))
        found = [(axis, False) for axis in _misfits(shape, declared) or axes]
    if not found:
        chunk = tuple(length or "any" for length in declared)
        raise PortamentoError(
            f"an input of the shape {shape} can't be cut into the port's chunks, of {chunk}",
            "The two may differ only along time. Give the port's batch size, and its order of axes.",
        )
    return found


def _misfits(shape: Shape, declared: Declared) -> list[int]:
    return [
        axis for axis, (length, wanted) in enumerate(zip(shape, declared, strict=True)) if wanted not in (None, length)
    ]


def _fixed_length(declared: Declared, axis: int) -> float:
    """To sort by: a free axis first, and then the shortest, since a chunk has fewer frames than features."""
    length = declared[axis]
    if length is None:
        return 0
    waveform = axis == len(declared) - 1 and set(declared[:-1]) <= {1, None} and length >= _LEAST_SAMPLES
    return 0.5 if waveform else length


def free_windows(shape: Shape, axis: int, recorded: bool) -> list[int]:
    """For a step that takes any length. Those that make whole chunks of the input, and enough of them, go first."""
    channels = int(np.prod(shape)) // shape[axis] // (shape[0] if axis else 1)
    steps = shape[axis]
    if channels <= 2 and recorded:
        return [*_SAMPLES, *_FRAMES]
    if channels <= 2 and steps >= LEAST_CHUNKS * min(_SAMPLES):
        return [*sorted(_SAMPLES, key=lambda window: (steps < LEAST_CHUNKS * window, steps % window > 0)), *_FRAMES]
    return [*sorted(_FRAMES, key=lambda window: window > 2 and steps % window > 0), *_SAMPLES * (channels <= 2)]


def keeps_pace(window: int, sizes: Sizes, per_chunk: Sequence[int]) -> bool:
    """Whether one more window makes an output of the reference's longer by what the port gives for it."""
    short, long = (sizes(window * MEASURED_CHUNKS * times) for times in (1, 2))
    if not short or len(short) != len(long):
        return False
    growths = [(b - a) / MEASURED_CHUNKS for a, b in zip(short, long, strict=True) if b != a]
    return any(size in per_chunk for size in growths or short)


def hop_within(window: int, sizes: Sizes, per_chunk: Sequence[int]) -> int | None:
    """For windows that overlap: the steps that make the reference's output longer by what the port gives for one."""

    def next_frame(steps: int) -> int:
        low, high, before = steps, steps + window, sizes(steps)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if sizes(middle) in (before, []) else (low, middle)
        return high

    first = next_frame(window * MEASURED_CHUNKS)
    second = next_frame(first)
    growths = [b - a for a, b in zip(sizes(first), sizes(second), strict=False) if b > a]
    hops = ((second - first) * size // growth for growth in growths for size in per_chunk if size % growth == 0)
    return next((hop for hop in hops if 0 < hop < window), None)


def hops_for_one_length(window: int, steps: int, sizes: Sequence[int], per_chunk: Sequence[int]) -> list[int]:
    """For a reference that takes only so many steps: those that give about as many frames as it has."""
    counts = [size / own for size in sizes for own in per_chunk if own]
    apart = [window] if any(abs(count - steps / window) <= 2 or count == 1 for count in counts) else []
    # The reference may pad nothing, the start, or both ends.
    hops = [hop for n in counts if n > 1 for hop in ((steps - window) / (n - 1), steps / n, steps / (n - 1))]
    return list(dict.fromkeys([*apart, *(int(hop) for hop in hops if hop.is_integer() and 0 < hop < window)]))


def with_contexts(cutting: Cutting) -> Iterator[Cutting]:
    """The first window may start with the stream, end its first hop, or be centred on it."""
    overlap = cutting.window - cutting.hop
    for context in dict.fromkeys((0, overlap, cutting.window // 2, overlap // 2) if overlap else (0,)):
        yield replace(cutting, context=context)


def is_a_stream(shape: Shape, axis: int) -> bool:
    """Longer than the chunk of any step model that is in use."""
    waveform = np.prod(shape) <= 2 * shape[axis] * shape[0] if axis else len(shape) == 1
    return shape[axis] > (4 * max(_SAMPLES) if waveform else 2 * max(_FRAMES))
