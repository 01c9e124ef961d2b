"""Greedy decoding of a transducer, by NeMo's rules."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from portamento.model import CannotRun
from portamento.model.transducer import ENCODED, Transducer
from portamento.tensors import Array

_FRAMES_AHEAD = 8  # most decisions are blanks, after which the next frame's logits are wanted for the same tokens


@dataclass(frozen=True)
class Decision:
    frame: int
    token: int
    """The blank, if it wrote none."""
    logits: Array


class Joint:
    """A transducer's logits on any frame, after the tokens that have been written so far."""

    def __init__(self, transducer: Transducer) -> None:
        self._runner = transducer.runner
        layers, width = transducer.rules.state_shape
        self._state = dict.fromkeys("hc", np.zeros((layers, 1, width), np.float32))
        self._last = transducer.rules.blank
        self._next_state = self._state
        self._known: dict[int, Array] = {}
        self._encoded = np.zeros(0)

    def hear(self, encoded: Array) -> None:
        """The (frames, width) that `logits` counts in from now on."""
        self._encoded = encoded
        self._known = {}

    def logits(self, frame: int) -> Array:
        if frame not in self._known:
            frames = self._encoded[None, frame : frame + _FRAMES_AHEAD]
            outputs = self._runner.run({ENCODED: frames, "targets": np.array([[self._last]]), **self._state})
            self._known = dict(enumerate(outputs["joint_logits"][0, :, 0], frame))
            self._next_state = {name: outputs[name] for name in self._state}
        return self._known[frame]

    def write(self, token: int) -> None:
        """After `logits` has been asked for."""
        self._state = self._next_state
        self._last = token
        self._known = {}


def decide(transducer: Transducer, stretches: Iterable[Array]) -> Iterator[Decision]:
    """`stretches` are the encoder's output, one (frames, width) after another."""
    rules, joint = transducer.rules, Joint(transducer)
    frame = start = written_here = 0
    for encoded in stretches:
        joint.hear(encoded)
        while frame < start + len(encoded):
            logits = joint.logits(frame - start)
            if np.isnan(logits).any():
                raise CannotRun("it gave NaN")
            token = int(logits[: rules.labels].argmax())
            step = rules.durations[logits[rules.labels :].argmax()] if rules.durations else 0
            yield Decision(frame, token, logits)
            if token != rules.blank:
                joint.write(token)
                written_here += 1
            if token == rules.blank or written_here == rules.most_symbols:
                step = max(step, 1)
            if step:
                frame += step
                written_here = 0
        start += len(encoded)


def written(decisions: Iterable[Decision], blank: int) -> list[int]:
    return [one.token for one in decisions if one.token != blank]


def forced(transducer: Transducer, encoded: Array, decisions: Sequence[Decision]) -> Array:
    """(decisions, logits): what it makes of each step of another model's path."""
    joint = Joint(transducer)
    joint.hear(encoded)
    rows = []
    for decision in decisions:
        rows.append(joint.logits(decision.frame))
        if decision.token != transducer.rules.blank:
            joint.write(decision.token)
    return np.stack(rows)
