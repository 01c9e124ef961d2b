"""Run any step model chunk by chunk, and hold it to an offline model or to another step."""

from portamento.verification.streaming.explaining import explain
from portamento.verification.streaming.hints import step_hint, suggesting_state
from portamento.verification.streaming.stream import Stream
from portamento.verification.streaming.telling import single_steps, stream_coverage, stream_notes

__all__ = ["Stream", "explain", "single_steps", "step_hint", "stream_coverage", "stream_notes", "suggesting_state"]
