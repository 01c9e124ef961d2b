"""The targets that are graphs for a runtime. Their builders are imported only when one is asked for."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from portamento import extras
from portamento.targets.target import Bundle, Job, Target


def require_onnx(purpose: str) -> None:
    extras.require("onnx", purpose)
    extras.require("onnxruntime", purpose)


def _plan(target: str, job: Job) -> Bundle:
    require_onnx(f"--to {target}")
    from portamento.targets.onnx.plan import plan

    return plan(target, job)


def _plan_coreml(job: Job) -> Bundle:
    from portamento.families.wav2vec2.coreml_export import plan

    return plan(job)


_SAMPLES = Annotated[int, Field(gt=0, lt=2**31)]
_COREML: dict[str, Any] = dict.fromkeys(("min_length", "max_length", "default_length"), _SAMPLES) | {
    "lengths": tuple[_SAMPLES, ...]
}
_COREML |= {"deployment_target": str, "normalize": bool, "quantize_all": bool}
_CPU = {"cpu": Literal["vnni", "any"]}

TARGETS = [
    Target(name, partial(_plan, name), families, options, graph=True, streams=True, quantises=name != "bpu")
    for name, families, options in (
        ("onnx", ("wav2vec2", "wenet"), {"lengths": bool, "normalize": bool} | _CPU),
        ("sherpa-onnx", ("wenet",), {"streaming": bool} | _CPU),
        ("bpu", ("wenet",), {"layer_norm": Literal["plain", "conv"]}),
    )
] + [Target("coreml", _plan_coreml, ("wav2vec2",), _COREML, graph=True, quantises=True)]
