"""The targets that are graphs for a runtime. Their builders are imported only when one is asked for."""

from functools import partial
from typing import Literal

from portamento import extras
from portamento.targets.target import Bundle, Job, Target


def require_onnx(purpose: str) -> None:
    extras.require("onnx", purpose)
    extras.require("onnxruntime", purpose)


def _plan(target: str, job: Job) -> Bundle:
    require_onnx(f"--to {target}")
    from portamento.targets.onnx.plan import plan

    return plan(target, job)


_CPU = {"cpu": Literal["vnni", "any"]}

TARGETS = [
    Target(name, partial(_plan, name), families, options, graph=True, quantises=name != "bpu")
    for name, families, options in (
        ("onnx", ("wav2vec2", "wenet"), {"lengths": bool, "normalize": bool} | _CPU),
        ("sherpa-onnx", ("wenet",), {"streaming": bool} | _CPU),
        ("bpu", ("wenet",), {"layer_norm": Literal["plain", "conv"]}),
    )
]
