"""What can be wrong with a cache. Each cause speaks only if its experiment ties the cache to the wrong layer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, product

import numpy as np

from portamento.model import Arrays, Overrides
from portamento.tensors import Array
from portamento.verification.recording import is_output
from portamento.verification.streaming.chunks import along
from portamento.verification.streaming.experiments import Experiments
from portamento.verification.streaming.step import Chunk

_RECENT = 4  # layers before the wrong one, of which a cache may hold frames
_LOUD = 1e4
_MOST_TRIALS = 64


@dataclass(frozen=True)
class CacheFault:
    cache: str
    cause: str
    fix: str
    evidence: str


def _indices(places: Array) -> list[Array]:
    return [np.unique(indices) for indices in np.nonzero(places)] if places.ndim else []


def _is_a_block(places: Array) -> bool:
    """As one layer's part of a cache is. Padding at both edges of a right one is not."""
    return bool(places.any() and places.sum() == np.prod([at[-1] - at[0] + 1 for at in _indices(places)]))


def _part(name: str, places: Array) -> str:
    """`cache`, or `cache[1, 0]` for a part of one that holds several layers'."""
    spans = [
        ":" if len(at) == length else str(at[0]) if len(at) == 1 else f"{at[0]}:{at[-1] + 1}"
        for at, length in zip(_indices(places), places.shape, strict=True)
    ]
    while spans and spans[-1] == ":":
        spans.pop()
    return f"{name}[{', '.join(spans)}]" if spans else name


def _always(chunks: Sequence[Chunk], name: str, holds: Callable[[Array, Array], Array]) -> Array | None:
    """The places at which what is given and what is returned are so related in every chunk but the first."""
    pairs = [(chunk.given[name], chunk.returned[name]) for chunk in chunks[1:]]
    if not pairs or any(given.shape != returned.shape or given.shape != pairs[0][0].shape for given, returned in pairs):
        return None
    places = np.asarray(np.all([holds(given, returned) for given, returned in pairs], axis=0))
    return places if places.any() else None


def stale(trial: Experiments) -> Iterator[CacheFault]:
    """From zero states it looks like zeros, so it is given noise."""
    noisy = trial.chunks(trial.with_noise(dict.fromkeys(trial.caches, True)))
    for name in trial.caches:
        places = _always(noisy, name, np.equal)
        empty = not any(chunk.returned[name].size for chunk in trial.plain)
        if empty and _keeps_frames(trial, name):
            yield CacheFault(
                name, "stale cache", f"Return {name} with this chunk's frames added.", f"{name} stays empty."
            )
        if places is not None and trial.is_read_first_here(name, places):
            part, output = _part(name, places), trial.port.step.state[name]
            yield CacheFault(
                name,
                "stale cache",
                f"Return the new state as {output}: {part} comes back unchanged.",
                f"Given noise in {part}, the port returns it, and {trial.row.port_name} is the first to read it.",
            )


def _keeps_frames(trial: Experiments, name: str) -> bool:
    """For a cache that stays empty: whether it hands back frames that it is given, which the wrong layer reads."""

    def filled(chunk: Chunk) -> Arrays:
        cache = trial.plain[0].returned[name]
        return chunk.returned | {name: np.ones([length or 1 for length in cache.shape], cache.dtype)}

    chunks, moved = trial.chunks(filled), trial.moved_by(filled)
    kept = len(chunks) > 1 and np.array_equal(chunks[1].given[name], chunks[1].returned[name])
    return kept and trial.row.port_name in moved and not set(moved) & set(trial.before)


def _zeros(chunks: Sequence[Chunk], name: str) -> Array:
    """The places that are zero after every chunk. For a cache that grows, whether all are."""
    zeros = [chunk.returned[name] == 0 for chunk in chunks]
    if len({one.shape for one in zeros}) > 1:
        return np.asarray(all(one.all() for one in zeros))
    return np.asarray(np.all(zeros, axis=0))


def zeroed(trial: Experiments, whole: bool = True) -> Iterator[CacheFault]:
    """A ReLU may keep a channel of a right cache at zero, so the layers that it could be made from are shaken."""
    suspects = [name for name in trial.caches if _zeros(trial.plain, name).any()]
    suspects = [name for name in suspects if _zeros(trial.plain, name).all() == whole]
    if not suspects:
        return
    layers = [name for name in (*trial.before[-_RECENT:], trial.row.port_name) if not is_output(name)]
    runs = [*trial.plain, *trial.chunks(trial.with_noise(dict.fromkeys(trial.caches, True)))]
    for layer, size in product(layers, (_LOUD, -_LOUD)):
        runs += trial.chunks(overrides=Overrides(nudge={layer: size}))
    for name in suspects:
        places = _zeros(runs, name)
        if _is_a_block(places) and trial.is_read_first_here(name, places):
            part, output = _part(name, places), trial.port.step.state[name]
            yield CacheFault(
                name,
                "dropped cache",
                f"Return the new state as {output}: {part} comes back as zeros.",
                f"{part} is zeros after every chunk, and {trial.row.port_name} is the first to read it.",
            )


def ignored(trial: Experiments) -> Iterator[CacheFault]:
    """Nothing reads it, so it is tied to the wrong layer by where it is made: after those before it, and no later."""
    layer = trial.port.layer

    def moves(name: str, layers: Sequence[str]) -> bool:
        still, nudged = (trial.chunks(overrides=Overrides(nudge=dict.fromkeys(layers, size))) for size in (0.0, 1.0))
        return not np.array_equal(still[0].returned[name], nudged[0].returned[name]) if still and nudged else True

    later = [name for name in trial.after if not is_output(name) and layer(name).leaf]
    recent = trial.before[-_RECENT:]
    for name in trial.caches:
        if trial.moved_by(trial.with_noise({name: True})) or not trial.plain[-1].returned[name].any():
            continue
        if (moves(name, recent) if recent else trial.follows_the_input(name)) and not (later and moves(name, later)):
            yield CacheFault(
                name,
                "dropped cache",
                f"Pass the incoming state {name} to {trial.row.port_name}: it is ignored.",
                f"Noise in {name} changes no layer and no output, and its next value is made at {trial.row.port_name}.",
            )


def exchanged(trial: Experiments) -> Iterator[CacheFault]:
    returned = trial.plain[-1].returned
    pairs = [(a, b) for a, b in combinations(trial.caches, 2) if returned[a].shape == returned[b].shape]
    if len(pairs) > 1:
        reach = {name: set(trial.moved_by(trial.with_noise({name: True}))) for name in trial.caches}
        read = {name for name, moved in reach.items() if trial.row.port_name in moved and not moved & set(trial.before)}
        pairs = [pair for pair in pairs if read & set(pair)]
    for a, b in pairs:
        if trial.mends(partial(_swapped, a, b)):
            yield CacheFault(
                a,
                "exchanged caches",
                f"Exchange {a} and {b} where the step returns or reads them, or in --state.",
                f"With each of {a} and {b} fed the other's state, {trial.row.port_name} is right on every chunk.",
            )


def _swapped(a: str, b: str, chunk: Chunk) -> Arrays:
    return chunk.returned | {a: chunk.returned[b], b: chunk.returned[a]}


def exchanged_within(trial: Experiments) -> Iterator[CacheFault]:
    """Several layers' states are often stacked along the first axes of one cache."""
    options = [
        (name, axis, pair)
        for name in trial.caches
        for axis, length in enumerate(trial.plain[-1].returned[name].shape[:-1][:2])
        for pair in combinations(range(length if length <= 6 else 0), 2)
    ]
    for name, axis, (a, b) in options[:_MOST_TRIALS]:
        if trial.mends(partial(_swapped_within, name, axis, a, b)):
            first, second = (f"{name}[{':, ' * axis}{index}]" for index in (a, b))
            yield CacheFault(
                name,
                "exchanged caches",
                f"Exchange {first} and {second} where the step returns or reads them.",
                f"With each fed the other's state, {trial.row.port_name} is right on every chunk.",
            )


def _swapped_within(name: str, axis: int, a: int, b: int, chunk: Chunk) -> Arrays:
    cache = chunk.returned[name]
    order = [b if index == a else a if index == b else index for index in range(cache.shape[axis])]
    return chunk.returned | {name: cache.take(order, axis)} if max(a, b) < len(order) else chunk.returned


def misplaced(trial: Experiments) -> Iterator[CacheFault]:
    """A conv's cache has to be the last frames that the conv was given."""
    sources = [f"{trial.row.port_name}<", *reversed(trial.before[-_RECENT:]), trial.row.port_name]
    chunks = trial.chunks(hearing=sources)
    if len(chunks) < 2:
        return
    frames = {name: chunks[-1].layers[name] for name in sources if name in chunks[-1].layers} | chunks[-1].inputs
    options = [
        (name, source, axis)
        for name in trial.caches
        for source, values in frames.items()
        for axis in range(values.ndim)
        if _joins(chunks[-1].given[name], values, axis)
        and chunks[0].returned[name].shape == chunks[-1].given[name].shape
    ]
    for name, source, axis in options[:_MOST_TRIALS]:
        newest = partial(_newest, name, source, axis)
        if not all(np.array_equal(newest(one)[name], one.returned[name]) for one in chunks) and trial.mends(
            newest, sources
        ):
            length = chunks[-1].returned[name].shape[axis]
            origin = f"the input of {source.removesuffix('<')}" if source.endswith("<") else source
            wanted = f"the last frame of {origin}" if length == 1 else f"the last {length} frames of {origin}"
            seen = all(np.isin(one.returned[name], _recent(name, source, axis, one)).all() for one in chunks[1:])
            yield CacheFault(
                name,
                "cache position" if seen else "wrong values in a cache",
                f"Keep in {name} {wanted}." + (" It now holds other frames, or another order." if seen else ""),
                f"With {wanted} as {name}, {trial.row.port_name} is right on every chunk.",
            )


def _frames_of(chunk: Chunk) -> Arrays:
    return chunk.layers | chunk.inputs


def _joins(cache: Array, values: Array, axis: int) -> bool:
    others = [one.shape[:axis] + one.shape[axis + 1 :] for one in (cache, values)]
    return cache.ndim == values.ndim and others[0] == others[1]


def _recent(name: str, source: str, axis: int, chunk: Chunk) -> Array:
    values = _frames_of(chunk)[source]
    return np.concatenate([chunk.given[name], values], axis) if name in chunk.given else values


def _newest(name: str, source: str, axis: int, chunk: Chunk) -> Arrays:
    cache = chunk.returned[name]
    return chunk.returned | {name: _recent(name, source, axis, chunk)[along(axis, -cache.shape[axis], None)]}


# A cache that is exchanged with an empty one looks dropped, and one that is dropped is also mended by the right frames.
# `ignored` is last, since it mends nothing: a port may have a state that it rightly never reads.
CAUSES: tuple[Callable[[Experiments], Iterator[CacheFault]], ...] = (
    exchanged,
    stale,
    zeroed,
    misplaced,
    partial(zeroed, whole=False),
    exchanged_within,
    ignored,
)
