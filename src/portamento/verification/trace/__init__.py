"""A model's runs, saved as one safetensors file, so that the other side can run anywhere else.

The first case's layers are stored under their own paths, beside `input/`, `output/`, `loss/` and `gradient/`.
Later cases have the same names below `case1/`, `case2/`, ... All else is JSON in the metadata.
"""

from portamento.verification.trace.read import TraceArtifact, is_trace
from portamento.verification.trace.write import TracedModel, run_for_trace, write_trace

__all__ = ["TraceArtifact", "TracedModel", "is_trace", "run_for_trace", "write_trace"]
