"""What the BPU's int8 will do to an export, simulated from the calibration data that its compiler is given."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from portamento.backends.onnx.fixed_scales import Flattened, InInt8
from portamento.backends.onnx.wiring import Declared
from portamento.families.wenet.bpu_drive import CALIBRATION, BpuRunner
from portamento.families.wenet.onnx_interface import is_outdated
from portamento.model import Arrays, Case, Cost, Divergence, Outcome, Overrides, Tap, Task
from portamento.model.findings import NOT_RUN, failed
from portamento.speech.stream import ChunkFeeder, windows
from portamento.tensors import Array
from portamento.verification.streams import STREAM


class _Int8Runner(BpuRunner):
    def __init__(self, exact: BpuRunner, rounded: Mapping[str, InInt8]) -> None:
        super().__init__(exact.graphs, exact.record)
        self._rounded = rounded

    def through(self, file: str, inputs: Arrays, tap: Tap | None, overrides: Overrides) -> list[Array]:
        return self._rounded[file].run(inputs)


def _samples(folder: Path, inputs: Mapping[str, Declared]) -> list[dict[str, Path]]:
    """Each calibration chunk's file for each input. None at all, unless every file is there and of the right size."""
    names = sorted({path.name for name in inputs for path in (folder / name).glob("*.bin")})
    samples = [{name: folder / name / file for name in inputs} for file in names]
    sizes = {name: 4 * np.prod([length or 0 for length in value.shape]) for name, value in inputs.items()}
    files = (entry for sample in samples for entry in sample.items())
    return samples if all(path.is_file() and path.stat().st_size == sizes[name] for name, path in files) else []


def _feeds(samples: list[dict[str, Path]], inputs: Mapping[str, Declared]) -> Iterator[Arrays]:
    for sample in samples:
        yield {
            name: np.fromfile(path, np.float32).reshape([length or 0 for length in inputs[name].shape])
            for name, path in sample.items()
        }


def _log_probs(runner: BpuRunner, feats: Array) -> Array:
    """(1, frames, units) of one stream, whose caches come from this runner too."""
    size, left = runner.shape.fixed or (0, 0)
    stream = ChunkFeeder(runner, runner.shape, size, left, primed=True)
    return np.concatenate(
        [stream.step(chunk)["ctc_log_probs"] for chunk in windows([feats], runner.shape, size)], axis=1
    )


def _flat_attention(softmax: Flattened) -> Divergence:
    layer = ".".join(softmax.node.split("/")[1:-1]) or softmax.node
    evidence = (
        f"In int8 the input of {softmax.node} has steps of {softmax.step:.2g}, and its real scores are within "
        f"{softmax.largest_score:.2g} of zero, so it can't tell them apart."
    )
    return Divergence(layer, "range too wide for int8", "Export it again.", (evidence,))


def _cost_note(cost: Cost, chunks: int) -> str:
    measure = "of the frames' labels change" if cost.measure == "labels" else "is the error in the scores"
    note = (
        f"With every tensor rounded to int8, by its largest value on the {chunks} calibration chunks, "
        f"{cost.fraction:.1%} {measure} (SNR {cost.snr_db:.0f} dB)."
    )
    if not cost.passed:
        note += f" That is over the usual budget of {cost.budget:.0%}."
    return f"{note} This is a simulation: Horizon's compiler chooses its own scales, and keeps some nodes in float."


def check_in_int8(
    exact: BpuRunner, folder: Path, inputs: Mapping[str, Mapping[str, Declared]], cases: Sequence[Case], task: Task
) -> Outcome:
    """`inputs` are by file. A softmax that int8 blinds is the graph's fault. The rest is a cost, and is reported."""
    samples = {file: _samples(folder / CALIBRATION, declared) for file, declared in inputs.items()}
    if not all(samples.values()):
        return Outcome(
            notes=(f"int8 was not simulated: {CALIBRATION}/ is missing, or doesn't fit the graphs' inputs.",)
        )
    rounded = {file: InInt8(folder / file, _feeds(samples[file], inputs[file])) for file in inputs}
    if flattened := [softmax for graph in rounded.values() for softmax in graph.flattened]:
        fault = _flat_attention(flattened[0])
        if is_outdated(exact.record):  # it is still the same model in float, and has always passed as that
            return Outcome(notes=(f"This export's mask won't survive on the BPU. {fault.evidence[0]} {fault.fix}",))
        return failed(fault)
    streams = [case.inputs[STREAM][0] for case in cases if STREAM in case.inputs and not case.derived]
    if not streams:
        return NOT_RUN
    wanted, found = (
        [_log_probs(runner, feats) for feats in streams] for runner in (exact, _Int8Runner(exact, rounded))
    )
    return Outcome(notes=(_cost_note(task.cost(wanted, found, None), len(samples["encoder.onnx"])),))
