"""What a reader of the verdict should know about a stream."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from portamento.errors import some
from portamento.model import Case, Runner
from portamento.model.altered import Altered
from portamento.verification.layers import Comparison
from portamento.verification.recording import OUTPUT, is_output
from portamento.verification.streaming.stream import Stream, StreamedPort
from portamento.verification.streams import LEAST_CHUNKS
from portamento.verification.verdict import StreamCoverage


def streamed_port(runner: Runner) -> StreamedPort | None:
    """Through whatever wraps it."""
    while isinstance(runner, Altered) and not isinstance(runner, StreamedPort):
        runner = runner.inner
    return runner if isinstance(runner, StreamedPort) else None


def single_steps(runner: Runner, cases: Sequence[Case]) -> list[Case]:
    """The cases as the port's own file takes them: for a stream, the first call of each."""
    port = streamed_port(runner)
    return [replace(case, inputs=port.step.first_call(case.inputs)) if port else case for case in cases]


def stream_coverage(comparison: Comparison) -> StreamCoverage | None:
    port = streamed_port(comparison.port)
    if port is None:
        return None
    alignment, cutting = port.stream.alignment, port.step.cutting
    lead = cutting.skipped / cutting.hop
    delays = dict(alignment.delays)
    for name in alignment.outputs.values() if lead else ():
        delays[name] = delays.get(name, 0) + round(lead * alignment.frames[name])
    return StreamCoverage(
        input=port.step.names[cutting.main],
        axis=cutting.axis,
        chunk=cutting.window,
        hop=cutting.hop,
        chunks=max(cutting.chunks(cutting.steps(run.case.inputs)) for run in comparison.port_runs.values()),
        state=dict(port.step.state),
        delay=delays.get(next(iter(alignment.outputs.values()), ""), 0),
        delays=delays,
        not_compared=list(_not_compared(port.stream)),
    )


def _frames(count: int) -> str:
    return "frame" if count == 1 else f"{count:,} frames"


def _not_compared(stream: Stream) -> Iterator[str]:
    alignment = stream.alignment
    for name, own in alignment.outputs.items():
        reference, port = alignment.reference[name], alignment.port.trims[own]
        name, own = name.removeprefix(OUTPUT), own.removeprefix(OUTPUT)
        if early := port.head - reference.head:
            yield f"the first {_frames(early)} of the port's {own}, from before the reference starts"
        if reference.head:
            yield f"the first {_frames(reference.head)} of the reference's {name}, during the port's warm-up"
        if reference.tail:
            yield f"the last {_frames(reference.tail)} of the reference's {name}, which the port has yet to give"
        if port.tail:
            yield f"the last {_frames(port.tail)} of the port's {own}, past the reference's end"


def stream_notes(comparison: Comparison) -> Iterator[str]:
    port, covered = streamed_port(comparison.port), stream_coverage(comparison)
    if port is None or covered is None:
        return
    stream, cutting = port.stream, port.step.cutting
    yield (
        f"The port was run from zero states for up to {covered.chunks:,} chunks of {covered.chunk:,}, "
        f"along axis {covered.axis} of {covered.input}."
    )
    if stream.plan.chosen:
        yield "It takes chunks of any length. To try another, give one chunk and its states as the inputs."
    if covered.hop < covered.chunk:
        start = f", and the first starts with {cutting.context:,} zeros" if cutting.context else ""
        yield f"Its chunks overlap: each is {covered.hop:,} on from the last{start}."
    if reference := stream.plan.reference:
        pairs = some((f"{name}={output}" for name, output in reference.state.items()), 8)
        yield f"The reference is a step model too, and was run in chunks of {reference.cutting.window:,} with {pairs}."
    first = next(iter(comparison.port_runs.values())).case
    if not first.excerpt and first.name == "inputs" and first.length != stream.plan.sources[0].steps:
        change = "extended" if first.length > stream.plan.sources[0].steps else "cut"
        yield f"The given input was {change} from {stream.plan.sources[0].steps:,} to {first.length:,} along time."
    if covered.chunks - stream.chunks_left_out < LEAST_CHUNKS and stream.plan.only_length:
        yield (
            f"The reference takes only this length, so fewer than {LEAST_CHUNKS} chunks were compared and a late "
            "fault could hide. Export it longer, or with a free time axis."
        )
    yield from _delays(stream, covered)
    if covered.not_compared:
        yield f"Not compared: {'; '.join(covered.not_compared)}."
    if unjoined := stream.alignment.unjoined:
        yield f"No layer of the reference has the frames of the port's {some(unjoined)}, so these were not paired."


def _delays(stream: Stream, covered: StreamCoverage) -> Iterator[str]:
    alignment = stream.alignment
    for name, delay in covered.delays.items():
        if is_output(name):
            steps = delay * covered.hop / alignment.frames[name]
            frames = "1 frame" if delay == 1 else f"{delay:,} frames"
            output = name.removeprefix(OUTPUT)
            yield f"The port's {output} has a constant delay of {frames}, or {steps:g} along its input."
    if silent := alignment.step.cutting.skipped:
        yield (
            f"The port gives what the reference gives once {silent:,} zeros are put before its input, and was held to "
            "that. Without them, the reference starts in another state."
        )
    if inner := [f"{name} by {delay}" for name, delay in alignment.delays.items() if not is_output(name)]:
        yield f"These layers are delayed, each in its own frames: {some(inner)}."
    if any(alignment.reference[name].head and own in alignment.delays for name, own in alignment.outputs.items()):
        yield "The warm-up's frames are right once the port's frames from before the stream are zeros, like padding."
