"""What the layers above agree on: a recognised model, and the protocols for opening, running and judging one."""

from portamento.model.artifact import Account, Artifact, Canonical, Expected, Rounding, Setting
from portamento.model.case import VARIATIONS, Case, Variation
from portamento.model.decoder import Decoder, Prompt
from portamento.model.findings import Cost, Divergence, Outcome, Transcript
from portamento.model.loaded import Lengths, LoadedModel, Part, Streaming
from portamento.model.model import Assumption, FrontEnd, LoadOptions, Model, Stated
from portamento.model.processor import Processor
from portamento.model.runner import PLAIN, Arrays, CannotRun, Layer, Overrides, Runner, Tap
from portamento.model.task import Task
from portamento.model.vocabulary import Vocabulary

__all__ = [
    "PLAIN",
    "VARIATIONS",
    "Account",
    "Arrays",
    "Artifact",
    "Assumption",
    "CannotRun",
    "Canonical",
    "Case",
    "Cost",
    "Decoder",
    "Divergence",
    "Expected",
    "FrontEnd",
    "Layer",
    "Lengths",
    "LoadOptions",
    "LoadedModel",
    "Model",
    "Outcome",
    "Overrides",
    "Part",
    "Processor",
    "Prompt",
    "Rounding",
    "Runner",
    "Setting",
    "Stated",
    "Streaming",
    "Tap",
    "Task",
    "Transcript",
    "Variation",
    "Vocabulary",
]
