"""A model that walks along its encoder's frames, and at each decides on a token from those that it has written."""

from dataclasses import dataclass, replace

from portamento.model.runner import Runner

ENCODED = "encoder_out"
"""The output of the model's main runner that the joint reads: (batch, frames, width)."""


@dataclass(frozen=True)
class TransducerRules:
    labels: int
    """With the blank. The joint gives their logits, and then those of the durations."""
    blank: int
    state_shape: tuple[int, int]
    """The predictor's layers, and their width."""
    durations: tuple[int, ...] = ()
    """The numbers of frames that it may move on by, if it predicts that too (TDT)."""
    most_symbols: int = 10
    """On one frame."""


@dataclass(frozen=True)
class OwnLimit:
    """A runtime that doesn't take the limit of tokens on one frame from the model's files."""

    runtime: str
    most_symbols: int | None


@dataclass(frozen=True)
class Transducer:
    runner: Runner
    """Takes `encoder_out`, `targets` of (batch, steps), and the states `h` and `c` of (layers, batch, width).

    Gives `joint_logits` of (batch, frames, steps, logits), and the states after the last step."""
    rules: TransducerRules
    own_limit: OwnLimit | None = None

    def as_its_runtime_decodes(self) -> "Transducer":
        most = self.own_limit.most_symbols if self.own_limit else None
        return replace(self, rules=replace(self.rules, most_symbols=most)) if most else self
