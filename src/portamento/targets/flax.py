"""A folder for our Flax NNX model, in the layout of transformers 4's Flax classes."""

from portamento.families.wav2vec2 import write
from portamento.families.wav2vec2.config import Config
from portamento.targets.target import Bundle, Job, Target, WeightFile


def _beyond_transformers(config: Config) -> str:
    beyond = {
        "norm-last models": not config.norm_first,
        "group-norm extractors": config.extractor_norm == "group",
        "HuBERT or WavLM": config.architecture != "wav2vec2",
        "a frame classifier": config.head == "frames",
    }
    return next((what for what, used in beyond.items() if used), "")


def _plan(job: Job) -> Bundle:
    assert job.model is not None
    model = write.with_head(job.model, job.options.get("head"))
    plan = write.in_layout(model, "flax")
    if beyond := _beyond_transformers(model.config):
        plan.notes.append(f"Load it with portamento.load_model: transformers 4 has no Flax class for {beyond}.")
    return Bundle(
        plan,
        [WeightFile("flax_model.msgpack", "msgpack", plan.tensors)],
        write.transformers_texts(model, plan),
    )


TARGET = Target("flax", _plan, ("wav2vec2",), options=write.OPTIONS)
