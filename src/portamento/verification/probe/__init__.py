"""What models are run on: what the user gave, and variations of it that look for trouble."""

from portamento.verification.probe.probe import Probe
from portamento.verification.probe.trying import accepts
from portamento.verification.probe.unprompted import NoInputs

__all__ = ["NoInputs", "Probe", "accepts"]
