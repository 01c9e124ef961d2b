"""How a WeNet model is written: as an experiment folder for WeNet or PaddleSpeech, or as graphs for a runtime."""

from dataclasses import replace
from functools import partial
from typing import Literal

from portamento.backends.onnx import require_onnx
from portamento.families.wenet import write
from portamento.recipes.ledger import Plan
from portamento.targets.graphs import CPU_OPTION, ONNX_OPTIONS
from portamento.targets.target import Bundle, Caveat, Job, Target, WeightFile


def _bundle(plan: Plan, weights: WeightFile, beside: write.Beside) -> Bundle:
    plan.notes += beside.notes
    return Bundle(plan, [weights], beside.texts, beside.copies)


def _plan_wenet(job: Job) -> Bundle:
    assert job.model is not None
    model, plan = job.model, write.in_layout(job.model, "wenet")
    bundle = _bundle(plan, WeightFile("final.pt", "torch", plan.tensors), write.for_wenet(model, plan))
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
    bundle = _bundle(plan, weights, write.for_paddle(model, plan))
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


_GRAPH_USAGE = {
    "onnx": "decoder_main --onnx_dir {port}  # WeNet's runtime",
    "sherpa-onnx": "sherpa_onnx.OfflineRecognizer.from_wenet_ctc({port/model.onnx}, {port/tokens.txt})",
    "bpu": "",  # it is compiled first
}


def _graphs(name: str, options: dict[str, object], schemes: tuple[str, ...]) -> Target:
    plan = partial(_plan_graphs, name)
    return Target(name, plan, options, runtime=True, streams=True, schemes=schemes, usage=_GRAPH_USAGE[name])


EXPORTERS: tuple[Target, ...] = (
    Target("wenet", _plan_wenet),
    Target("paddle", _plan_paddle),
    _graphs("onnx", ONNX_OPTIONS, schemes=("int8",)),
    _graphs("sherpa-onnx", {"streaming": bool} | CPU_OPTION, schemes=("int8",)),
    _graphs("bpu", {"layer_norm": Literal["plain", "conv"]}, schemes=()),
)
