"""Write a Whisper model as the one file that `whisper.load_model` takes."""

import base64
import gzip
from pathlib import Path

import numpy as np

from portamento.families.whisper.config import Config
from portamento.families.whisper.openai import package
from portamento.families.whisper.openai.dims import dims_of
from portamento.families.whisper.openai.layout import DIMS, STATE, OpenAILayout
from portamento.families.whisper.openai.names import to_openai
from portamento.families.whisper.source import canonical_of, generation_of, require_ids
from portamento.families.whisper.standard import default_alignment_heads
from portamento.formats import torch
from portamento.recipes.precision import cast_weights
from portamento.targets.target import Bundle, Job, Target
from portamento.tensors.dtypes import DTYPES


def _alignment_notes(job: Job, config: Config) -> list[str]:
    """The package knows the heads of OpenAI's own models, by their names, and reads none from a file."""
    heads = generation_of(job)[0].alignment_heads or ()
    if set(heads) == set(default_alignment_heads(config)):
        return []
    chosen = np.zeros((config.decoder.layers, config.decoder.heads), bool)
    for layer, head in heads:
        chosen[layer, head] = True
    dump = base64.b85encode(gzip.compress(chosen.tobytes(), mtime=0))
    return [
        "openai-whisper reads no alignment heads from a file, and times words by the decoder's upper half. "
        f"For the source's, call model.set_alignment_heads({dump!r}) after loading."
    ]


def _plan(job: Job) -> Bundle:
    assert job.model is not None
    config: Config = job.model.config
    require_ids(job)
    package.refuse_what_it_cannot_hold(job, OpenAILayout.library)
    plan = canonical_of(job)
    plan = plan.then(to_openai(plan.tensors))
    if job.dtype:
        plan = plan.then(cast_weights(plan.tensors, DTYPES[job.dtype]))
    plan.notes += _alignment_notes(job, config) + package.decoding_notes(config, OpenAILayout.library)

    def write(path: Path) -> list[str]:
        torch.write(path, plan.tensors, under=STATE, beside={DIMS: dims_of(config)})
        return []

    return Bundle(plan, [], write=write)


OPENAI_WHISPER = Target(OpenAILayout.name, _plan, runtime=True, one_file=True, usage="whisper.load_model({port})")
