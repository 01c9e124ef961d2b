"""ACE-Step's released folders, from a training checkpoint or from one component."""

from dataclasses import replace

from portamento.families.acestep.dcae import DCAE
from portamento.families.acestep.family import split, tensors_of
from portamento.families.library.family import Config
from portamento.formats.text import json_text
from portamento.model import Model
from portamento.targets.folders import weight_file
from portamento.targets.target import Bundle, Job, Target


def _plan(job: Job) -> Bundle:
    assert job.model is not None
    plan, configs = split(job.checkpoint), job.model.config
    weights = [weight_file("diffusers", tensors_of(plan, folder), job, f"{folder}/") for folder in configs]
    bundle = Bundle(plan, weights, {f"{folder}/config.json": json_text(config) for folder, config in configs.items()})
    if job.options.get("run") and DCAE.folder in configs and job.reference:
        source = job.reference.checkpoint
        dcae = replace(source, tensors=tensors_of(split(source), DCAE.folder))
        config = Config(DCAE.class_name, configs[DCAE.folder], None)
        bundle.check = DCAE.folder, Model("library", "diffusers", dcae, config, None, as_saved=False)
        plan.notes.append("Only the DCAE was run: the other two classes are ACE-Step's own.")
    else:
        bundle.unchecked = "ACE-Step's classes are its own. --option run=true runs the DCAE, in diffusers"
    return bundle


EXPORTERS: tuple[Target, ...] = (Target("ace-step", _plan, options={"run": bool}, shards=True, usage=""),)
