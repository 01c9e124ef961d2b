"""An experiment folder in today's WeNet layout, and one for PaddleSpeech."""

from dataclasses import replace
from pathlib import Path

from portamento.families.wenet import write
from portamento.model import Model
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


WENET = Target("wenet", _plan_wenet, ("wenet",))
PADDLE = Target("paddle", _plan_paddle, ("wenet",))
