"""A folder with a torchaudio state dict, and the arguments that build its model."""

from portamento.errors import PortamentoError
from portamento.families.wav2vec2 import torchaudio_files, write
from portamento.formats.text import json_text
from portamento.targets.target import Bundle, Job, Target, WeightFile


def _plan(job: Job) -> Bundle:
    assert job.model is not None
    if beyond := torchaudio_files.limits(job.model.config):
        raise PortamentoError(f"torchaudio's model can't have {beyond[0]}", "Use --to transformers or --to flax.")
    plan = write.in_layout(job.model, "torchaudio")
    texts = {torchaudio_files.FILE: json_text(torchaudio_files.describe(job.model))}
    return Bundle(plan, [WeightFile("model.pt", "torch", plan.tensors)], texts)


TARGET = Target("torchaudio", _plan, ("wav2vec2",))
