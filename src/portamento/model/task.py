"""What a model is for, apart from its network: what it is run on, what it says, and what a loss of precision costs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from portamento.model.case import Case
from portamento.model.findings import Cost, Outcome, Transcript
from portamento.model.vocabulary import Vocabulary
from portamento.tensors import Array


@dataclass(frozen=True)
class Answers:
    """Both models' main output on one case, in the reference's layout."""

    case: Case
    reference: Array
    port: Array
    tie: float
    """Scores that are this close are not told apart."""


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    transcripts: tuple[Transcript, ...] = ()


class Task(ABC):
    name: str

    @abstractmethod
    def judge(
        self, output: str, answers: Sequence[Answers], reference: Vocabulary | None, port: Vocabulary | None
    ) -> Judgement:
        """Whether a user would get the same from both. `output` names the main output."""

    @abstractmethod
    def cost(self, reference: Sequence[Array], port: Sequence[Array], budget: float | None) -> Cost:
        """From each model's main output on each case."""
