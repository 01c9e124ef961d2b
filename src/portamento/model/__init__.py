"""What the layers above agree on: a recognised model, and the protocol for running one."""

from portamento.model.model import Assumption, FrontEnd, Model, Reading
from portamento.model.runner import PLAIN, Arrays, CannotRun, Layer, Runner, Tap, Trial
from portamento.model.side import Lengths, Side, Streaming
from portamento.model.vocabulary import Vocabulary

__all__ = [
    "PLAIN",
    "Arrays",
    "Assumption",
    "CannotRun",
    "FrontEnd",
    "Layer",
    "Lengths",
    "Model",
    "Reading",
    "Runner",
    "Side",
    "Streaming",
    "Tap",
    "Trial",
    "Vocabulary",
]
