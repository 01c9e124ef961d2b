"""Line a step model's frames up with the reference's: its delay, and the frames that can't be compared."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from portamento.model import Arrays, CannotRun, Overrides, Runner
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.verification.recording import OUTPUT, is_output, listen
from portamento.verification.streaming.chunks import Seam, Trim, along
from portamento.verification.streaming.frames import StreamValue, changed_frames
from portamento.verification.streaming.links import Chunked, FrameLink, Linker
from portamento.verification.streaming.runners import Joining
from portamento.verification.streaming.step import STATE, StepModel, by_name, everything


@dataclass(frozen=True)
class StreamAlignment:
    step: StepModel
    port: Joining
    reference: Mapping[str, Trim]
    hidden: Collection[str]
    """The reference's layers that are not compared."""
    delays: Mapping[str, int]
    """Of the port's values that are late, each in its own frames."""
    frames: Mapping[str, int]
    """In one chunk, of each of the port's values that is joined."""
    outputs: Mapping[str, str]
    """The port's output for each of the reference's that runs along time."""
    unjoined: Sequence[str]
    """The port's layers whose frames no layer of the reference has."""


class StreamValues:
    """Both models' values on one stream, which is cut in one way."""

    def __init__(self, reference: Runner, port: Runner, step: StepModel, inputs: Arrays) -> None:
        self._reference, self._port, self.step, self._inputs = reference, port, step, inputs
        self._whole, self._chunked = self._values(inputs)
        self._linker = Linker((reference, port), self._whole, self._chunked)
        self.alike = self._linker.alike()

    def _values(self, inputs: Arrays) -> tuple[Arrays, Chunked]:
        whole: Arrays = {}
        listen(self._reference, inputs, whole.__setitem__)
        return whole, self._run_port(inputs)

    def _run_port(self, inputs: Arrays, overrides: Sequence[Overrides] = ()) -> Chunked:
        def within(index: int) -> Overrides:
            return overrides[index] if overrides else Overrides()

        return by_name(list(self.step.run(self._port, inputs, within, everything)))

    @property
    def score(self) -> tuple[int, int]:
        """How many of the reference's outputs, and of all its values, the port gives on every frame."""
        exact = {link.reference.name for link in self._warmed if link.exact or link.warm_up}
        return sum(map(is_output, exact)), len(exact)

    @property
    def settled(self) -> bool:
        outputs = [link for link in self._warmed if is_output(link.reference.name)]
        return bool(outputs) and all(link.exact or link.warm_up for link in outputs)

    def leads(self) -> list[int]:
        """The delays that were found, in steps of the input, the longest first."""
        steps = {link.delay * self.step.cutting.hop / _frames_in_a_chunk(link.port) for link in self.alike}
        return sorted((int(one) for one in steps if one and one.is_integer()), reverse=True)

    @cached_property
    def _warmed(self) -> list[FrameLink]:
        """A late layer's first frames are from before the stream, where the reference has padding, and later layers
        read them. What they spoil is left out, but only if it is right once those frames are zeros."""
        late = [link for link in self.alike if link.delay and not is_output(link.port.name)]
        if not late or all(link.exact for link in self.alike):
            return self.alike
        try:
            plain = self._run_port(self._inputs, self._zeroing(late, zero=False))
            zeroed = self._run_port(self._inputs, self._zeroing(late, zero=True))
        except CannotRun:
            return self.alike
        links = []
        for link in self.alike:
            name, seam = link.port.name, link.port.seam
            spoilt = changed_frames(StreamValue(name, plain[name], seam), zeroed[name]) - link.delay
            warm_up = max(int(spoilt.max(initial=-1)) + 1, 0)
            proven = replace(link, port=StreamValue(name, zeroed[name], seam)).exact
            links.append(replace(link, warm_up=warm_up) if proven and 3 * warm_up <= link.port.frames else link)
        return links

    def _zeroing(self, late: Sequence[FrameLink], zero: bool) -> list[Overrides]:
        """For each chunk. Without `zero` nothing is changed, and the model still takes the same path."""
        substitutes: list[dict[str, partial[Array]]] = [{} for _ in late[0].port.parts]
        for link in (link for link in late if link.port.name.partition("#")[0] in self._port.layers):
            track = link.port
            kept = np.ones(track.shape, bool)
            kept[along(track.seam.axis, 0, link.delay)] = not zero
            for own, mask in zip(substitutes, track.seam.split(kept, [p.shape for p in track.parts]), strict=True):
                own[track.name] = partial(_masked, mask)
        return [Overrides(substitute=own) for own in substitutes]

    def alignment(self, in_step: bool) -> StreamAlignment:
        """`in_step`: the reference is a step model that takes the same chunks."""
        alike = self._warmed
        unlike, hidden = self._unlike()
        links = [*alike, *unlike]
        # The first link of each value counts.
        of_reference = {link.reference.name: link for link in reversed(links)}
        of_port = {link.port.name: link for link in reversed(links)}
        of_port |= {link.port.name: link for link in of_reference.values() if link.alike}
        seams = {name: link.port.seam for name, link in of_port.items()}
        seams |= self._other_outputs(of_reference.keys(), seams)
        if in_step and not any(link.delay for link in links):
            # A layer of another shape may be the fault itself.
            rest = [name for name in self._chunked if name not in seams and not is_output(name)]
            seams |= {name: likely_seam(self._chunked[name], self.step) for name in rest}
        late = {name for name, link in of_port.items() if link.delay and (link.alike or is_output(name))}
        return StreamAlignment(
            self.step,
            Joining(
                {name: seams[name] for name in self._chunked if name in seams},
                {name: link.port_trim for name, link in of_port.items()},
            ),
            {name: link.reference_trim for name, link in of_reference.items()},
            hidden,
            {name: of_port[name].delay for name in self._chunked if name in late},
            {name: _frames_in_a_chunk(link.port) for name, link in of_port.items()},
            {name: of_reference[name].port.name for name in self._whole if is_output(name) and name in of_reference},
            [name for name in self._chunked if name not in seams and name.partition("#")[0] in self._port.layers],
        )

    def _unlike(self) -> tuple[list[FrameLink], set[str]]:
        """The links that values don't vouch for, and the reference's layers that are better left out."""
        changed: tuple[Arrays, Chunked] = {}, {}
        if not self.settled:
            with suppress(CannotRun):
                changed = self._values(self._changed_halfway())
        links = self._linker.unlike(self._warmed, *changed)
        outputs = [link for link in links if is_output(link.port.name)]
        if outputs and all(link.starts_alike for link in outputs):
            # The port starts right. So a layer that differs from its first frame on is only folded or fused,
            # which no later value can show once they are all wrong.
            kept = [link for link in links if link.starts_alike or link.port.name.startswith(STATE)]
            return kept, {link.reference.name for link in links} - {link.reference.name for link in kept}
        if any(link.delay for link in self._warmed):
            # These layers are wrong on later frames too. A correction of one is then judged past its warm-up.
            most = max(link.warm_up for link in self._warmed)
            inner = [link for link in links if link not in outputs]
            links = [*outputs, *(replace(one, warm_up=min(most + one.delay, one.port.frames // 4)) for one in inner)]
        return links, set()

    def _changed_halfway(self) -> Arrays:
        cutting = self.step.cutting
        start = cutting.skipped + cutting.length(cutting.chunks(cutting.steps(self._inputs)) // 2)
        changed = np.array(self._inputs[cutting.main])
        later = changed[along(cutting.axis, start, None)]
        later[...] = np.flip(later, cutting.axis) * (0.5 if is_float(changed.dtype) else 1)
        return self._inputs | {cutting.main: changed}

    def _other_outputs(self, linked: Collection[str], seams: Mapping[str, Seam]) -> dict[str, Seam]:
        """The reference may return what the port has after its last chunk: a score for it all, or its states."""
        sizes = {values.size for name, values in self._whole.items() if is_output(name) and name not in linked}
        states = {OUTPUT + name for name in self.step.state.values()}
        found = {}
        for name, parts in self._chunked.items():
            if is_output(name) and name not in seams and parts[-1].size in sizes:
                found[name] = Seam(last=True)
            elif is_output(name) and name not in seams and name not in states:
                found[name] = likely_seam(parts, self.step)
        return found


def likely_seam(parts: Sequence[Array], step: StepModel) -> Seam:
    """With nothing to hold it to: along an axis that is as long as a chunk, or else a chunk to a frame."""
    cutting, shape = step.cutting, parts[-1].shape
    axes = [axis for axis, length in enumerate(shape) if length == cutting.hop > 1]
    if not axes or any(part.shape != shape for part in parts):
        return Seam()
    return Seam(cutting.axis if cutting.axis in axes else axes[-1], stacked=False)


def _frames_in_a_chunk(track: StreamValue) -> int:
    return track.seam.frames(track.parts[-1].shape)


def _masked(kept: Array, values: Array) -> Array:
    return np.where(kept, values, 0) if kept.shape == values.shape else values
