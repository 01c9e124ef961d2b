"""From a stream's first wrong layer to the chunk, and to the cache if one is at fault."""

import re
from dataclasses import replace

import numpy as np

from portamento import progress
from portamento.model import Divergence
from portamento.verification.layers import Comparison, Failure
from portamento.verification.streaming.caches import CAUSES, CacheFault, exchanged, exchanged_within, misplaced
from portamento.verification.streaming.experiments import Experiments, first_wrong_chunk
from portamento.verification.streaming.step import STATE
from portamento.verification.streaming.stream import StreamedPort
from portamento.verification.streaming.telling import streamed_port
from portamento.verification.streams import in_chunk


def explain(comparison: Comparison, failure: Failure, divergence: Divergence) -> Divergence:
    """The divergence as it is, unless the port is run as a stream."""
    port = streamed_port(comparison.port)
    if port is None:
        return divergence
    if failure.port.error:
        raised = re.search(r"\(in chunk (\d+)\)$", failure.port.error)
        return replace(divergence, layer=in_chunk(int(raised[1]), divergence.layer)) if raised else divergence
    wrong = [row for row in failure.rows if not row.passed]
    row = next((row for row in wrong if not row.port_name.startswith(STATE)), wrong[0])
    chunk = first_wrong_chunk(port, failure, row)
    if chunk is None:
        return replace(divergence, layer=in_chunk(0, divergence.layer))
    since = f"It is right before chunk {chunk}." if chunk else "It is wrong from chunk 0."
    measured = (*divergence.evidence[:1], since)
    if not row.port_name.startswith(STATE):
        with progress.task("Looking at the caches"), np.errstate(all="ignore"):
            fault = _cache_fault(Experiments(comparison, port, failure, row), chunk, divergence)
        if fault:
            layer, evidence = in_chunk(chunk, fault.cache), (*measured, fault.evidence)
            return Divergence(layer, fault.cause, fault.fix, evidence, row.port_name, divergence.case)
    found = replace(divergence, layer=in_chunk(chunk, divergence.layer), evidence=(*measured, *divergence.evidence[1:]))
    return _at_an_earlier_cache(port, failure, found, chunk) if found.cause == "unknown" else found


def _cache_fault(trial: Experiments, chunk: int, divergence: Divergence) -> CacheFault | None:
    """No cache is at fault in the first chunk. But a layer that should be late is wrong there too, being early."""
    if not trial.caches or (not chunk and divergence.cause != "unknown"):
        return None
    causes = CAUSES if chunk else (exchanged, misplaced, exchanged_within)
    return next((fault for cause in causes for fault in cause(trial)), None)


def _at_an_earlier_cache(port: StreamedPort, failure: Failure, divergence: Divergence, chunk: int) -> Divergence:
    """Beside another step model, a cache may differ while every layer still agrees."""
    for row in (row for row in failure.rows if not row.passed and row.port_name.startswith(STATE)):
        earlier = first_wrong_chunk(port, failure, row)
        if earlier is not None and earlier == chunk - 1:
            cache = row.port_name.removeprefix(STATE)
            evidence = f"{cache} differs from the reference's {row.name.removeprefix(STATE)} after chunk {earlier}."
            return replace(divergence, layer=in_chunk(earlier, cache), evidence=(*divergence.evidence, evidence))
    return divergence
