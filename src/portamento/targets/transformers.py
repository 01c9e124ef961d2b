"""A folder that transformers' `from_pretrained` loads."""

from portamento.errors import PortamentoError
from portamento.families.wav2vec2 import write
from portamento.targets import library
from portamento.targets.target import Bundle, Job, Target


def _plan(job: Job) -> Bundle:
    assert job.model is not None
    if job.model.family == "library":
        return library.plan("transformers", job)
    model = write.with_head(job.model, job.options.get("head"))
    if model.config.head == "frames" and model.config.architecture == "hubert":
        raise PortamentoError(
            "transformers has no frame classifier for HuBERT",
            "Use --option head=ctc, or --set architecture=wav2vec2, which computes the same.",
        )
    plan = write.in_layout(model, "transformers")
    weights = library.weight_file("transformers", plan.tensors, job)
    return Bundle(plan, [weights], write.transformers_texts(model, plan))


TARGET = Target("transformers", _plan, ("wav2vec2", "library"), options=write.OPTIONS, shards=True)
