"""What models are run on: what the user gave, and variations of it that look for trouble."""

from portamento.verification.probe.probe import NoInputs, Probe
from portamento.verification.probe.trying import accepts

__all__ = ["NoInputs", "Probe", "accepts"]
