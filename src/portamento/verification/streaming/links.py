"""For each of a step model's values: where time runs in it, and how late it is beside the reference's."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from portamento.model import Runner
from portamento.tensors import Array
from portamento.verification.pairing import kind_of
from portamento.verification.recording import is_output
from portamento.verification.streaming.chunks import Trim
from portamento.verification.streaming.frames import (
    StreamValue,
    agrees_throughout,
    chunked_tracks,
    delay_between,
    first_change,
    laid_like,
    starts_alike,
    whole_tracks,
)
from portamento.verification.streaming.step import STATE

Chunked = Mapping[str, Sequence[Array]]

EXACT = 1e-4
"""Of a value's peak."""


@dataclass(frozen=True)
class FrameLink:
    """Frame `t` of the reference's value is frame `t + delay` of the port's."""

    reference: StreamValue
    port: StreamValue
    delay: int
    alike: bool
    """They have the same values well into the stream. Otherwise only their shapes and places suit each other."""
    warm_up: int = 0
    """The reference's first frames, which are not compared."""

    @property
    def exact(self) -> bool:
        return self.alike and agrees_throughout(self.reference, self.port, self.delay, EXACT)

    @property
    def starts_alike(self) -> bool:
        return starts_alike(self.reference, self.port, self.delay)

    @property
    def _unreached(self) -> int:
        return self.reference.frames - (self.port.frames - self.delay)

    @property
    def reference_trim(self) -> Trim:
        return Trim(self.reference.seam.axis, self.warm_up, max(self._unreached, 0))

    @property
    def port_trim(self) -> Trim:
        return Trim(self.port.seam.axis, self.delay + self.warm_up, max(-self._unreached, 0))


def _sort_of(name: str) -> tuple[bool, bool]:
    return is_output(name), name.startswith(STATE)


class Linker:
    def __init__(self, runners: tuple[Runner, Runner], whole: Mapping[str, Array], chunked: Chunked) -> None:
        """From the reference's values on a stream, and the port's on each of its chunks."""
        self._runners = runners
        self._chunks = len(next(iter(chunked.values())))
        self._places = [{name: n / len(side) for n, name in enumerate(side)} for side in (whole, chunked)]
        self._port_tracks: dict[tuple[object, int], list[StreamValue]] = defaultdict(list)
        for name, parts in chunked.items():
            for track in chunked_tracks(name, parts):
                self._port_tracks[_sort_of(name), track.frame_size].append(track)
        self._options = {name: self._options_for(name, values) for name, values in whole.items() if values.size}

    def _options_for(self, name: str, values: Array) -> list[tuple[StreamValue, StreamValue]]:
        """Those of about the same shape, the likeliest first."""
        options = [
            (reference, port)
            for reference in whole_tracks(name, values)
            for port in self._port_tracks[_sort_of(name), reference.frame_size]
            if 2 * abs(reference.frames - port.frames) <= max(reference.frames, port.frames)
        ]
        return sorted(options, key=lambda option: self._unlikeness(*option))

    def _unlikeness(self, reference: StreamValue, port: StreamValue) -> tuple[bool, bool, int, bool, float]:
        kinds = [
            kind_of(runner.layer(one.name).kind) for runner, one in zip(self._runners, (reference, port), strict=True)
        ]
        return (
            reference.name != port.name,
            kinds[0] != kinds[1],
            abs(reference.frames - port.frames) // self._chunks,
            reference.frame != laid_like(port, reference).frame,
            abs(self._places[0][reference.name] - self._places[1][port.name]),
        )

    def alike(self) -> list[FrameLink]:
        """Each of the reference's values with all that equal it in the port, at the delay of the likeliest."""
        links: list[FrameLink] = []
        for options in self._options.values():
            found = ((reference, port, delay_between(reference, port)) for reference, port in options)
            own = [FrameLink(a, laid_like(b, a), delay, True) for a, b, delay in found if delay is not None]
            links += [link for link in own if (link.reference, link.delay) == (own[0].reference, own[0].delay)]
        return links

    def unlike(self, alike: Collection[FrameLink], whole: Mapping[str, Array], chunked: Chunked) -> list[FrameLink]:
        """For the rest, among which a wrong layer is. These values are from an input that changes halfway.

        Values can't show their delay. But whatever its weights, a layer that is late answers late to that change.
        """
        linked = {link.reference.name for link in alike}, {link.port.name for link in alike}
        options = [
            (reference, port)
            for name, found in self._options.items()
            for reference, port in found
            if name not in linked[0] and port.name not in linked[1] and self._same_rate(reference, port)
        ]
        links: list[FrameLink] = []
        seen: tuple[set[str], set[str]] = set(), set()
        options.sort(key=lambda option: (not starts_alike(*option), self._unlikeness(*option)))
        for reference, port in options:
            if reference.name not in seen[0] or port.name not in seen[1]:
                seen[0].add(reference.name)
                seen[1].add(port.name)
                link = FrameLink(reference, laid_like(port, reference), 0, False)
                links.append(replace(link, delay=_lateness(link, whole, chunked)))
        return links

    def _same_rate(self, reference: StreamValue, port: StreamValue) -> bool:
        """One frame more in each chunk, as a conv's input has with its cache, is another value."""
        return is_output(reference.name) or 2 * abs(reference.frames - port.frames) < self._chunks


def _lateness(link: FrameLink, whole: Mapping[str, Array], chunked: Chunked) -> int:
    if link.reference.name not in whole or link.port.name not in chunked:
        return 0
    early = first_change(link.reference, [whole[link.reference.name]])
    late = first_change(link.port, chunked[link.port.name])
    return late - early if early and late and 0 < late - early < link.port.frames // 3 else 0
