"""What every family's export to ONNX has in common. Importing it needs no runtime."""

from typing import Any, Literal

from portamento.errors import PortamentoError
from portamento.model import Arrays, FrontEnd
from portamento.speech.calibration import calibration_clips
from portamento.speech.features import network_inputs
from portamento.targets.target import Job

CPU_OPTION: dict[str, Any] = {"cpu": Literal["vnni", "any"]}
ONNX_OPTIONS: dict[str, Any] = {"lengths": bool, "normalize": bool} | CPU_OPTION
"""Of `--to onnx`. A family that has no use for one refuses it by name."""


def lossy_scheme(target: str, job: Job, has_float16: bool) -> str:
    """`int8`, `float16`, or empty for float32. Refuses any other precision."""
    assert job.model is not None
    if job.dtype in ("", "float32"):
        return "int8" if job.quantize else ""
    if job.dtype == "float16" and has_float16 and not job.quantize:
        return "float16"
    asked = f"{job.dtype} and int8 at once" if job.quantize else job.dtype
    raise PortamentoError(
        f"--to {target} can't be {asked} for a {job.model.family} model",
        "wav2vec2, Whisper and Parakeet models can be float16 or int8, and WeNet models int8.",
    )


def refuse_chunks(job: Job) -> None:
    """For an export that takes whole utterances."""
    if job.chunk_size is not None or job.left_chunks is not None:
        raise PortamentoError("--chunk-size and --left-chunks are for a streaming WeNet export", "Leave them out.")


def calibration_feeds(job: Job, front_end: FrontEnd, names: tuple[str, ...]) -> list[Arrays]:
    """The network's inputs for each calibration clip, under the names that the graph has for them."""
    clips = calibration_clips(job.clips(), front_end.sample_rate)
    return [dict(zip(names, network_inputs(front_end, [clip]).values(), strict=True)) for clip in clips]
