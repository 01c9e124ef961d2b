"""How a WeNet model is written: as an experiment folder for WeNet or PaddleSpeech, or as graphs for a runtime."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from portamento.backends.onnx import require_onnx
from portamento.families.wenet import write
from portamento.model import Model
from portamento.targets.graphs import CPU_OPTION, ONNX_OPTIONS
from portamento.targets.target import Bundle, Caveat, Job, Target, WeightFile


def _pieces(model: Model) -> dict[str, Path]:
    return {write.PIECES_FILE: model.config._pieces} if model.config._pieces else {}


def _plan_wenet(job: Job) -> Bundle:
    assert job.model is not None
    model, plan = job.model, write.in_layout(job.model, "wenet")
    bundle = Bundle(
        plan, [WeightFile("final.pt", "torch", plan.tensors)], write.wenet_texts(model, plan), _pieces(model)
    )
    if model.config.mask_rule == "old":
        bundle.caveat = Caveat(
            "Today's WeNet has no key for the mask rule of 2021, and will use its own. That changes only the shorter "
            "items of a padded batch.",
            replace(model.config, mask_rule="new"),
        )
    return bundle


def _plan_paddle(job: Job) -> Bundle:
    assert job.model is not None
    model, plan = job.model, write.in_layout(job.model, "paddle")
    weights = WeightFile("model.pdparams", "pdparams", plan.tensors)
    bundle = Bundle(plan, [weights], write.paddle_texts(model, plan), _pieces(model))
    fixed, differs, refuses = write.as_paddlespeech(model.config)
    if refuses:
        plan.notes.append(f"PaddleSpeech's U2Model can't build {' or '.join(refuses)}. Use portamento.load_model.")
    elif differs:
        bundle.caveat = Caveat(
            f"PaddleSpeech's U2Model loads these files, but computes with {'; '.join(differs)}.", fixed
        )
    return bundle


def _plan_graphs(target: str, job: Job) -> Bundle:
    require_onnx(f"--to {target}")
    from portamento.families.wenet.onnx_export import plan

    return plan(target, job)


def _graphs(name: str, options: dict[str, object], quantises: bool) -> Target:
    return Target(name, partial(_plan_graphs, name), options, graph=True, streams=True, quantises=quantises)


EXPORTERS: tuple[Target, ...] = (
    Target("wenet", _plan_wenet),
    Target("paddle", _plan_paddle),
    _graphs("onnx", ONNX_OPTIONS, quantises=True),
    _graphs("sherpa-onnx", {"streaming": bool} | CPU_OPTION, quantises=True),
    _graphs("bpu", {"layer_norm": Literal["plain", "conv"]}, quantises=False),
)
