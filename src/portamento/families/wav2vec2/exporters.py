"""How a wav2vec2 model is written for each library and runtime. A graph's builder is imported when it is asked for."""

from typing import Any

from portamento.backends.coreml.options import OPTIONS as PROGRAM_OPTIONS
from portamento.backends.onnx import require_onnx
from portamento.errors import PortamentoError
from portamento.families.wav2vec2 import torchaudio_files, transformers_files, write
from portamento.families.wav2vec2.config import Config
from portamento.formats.text import json_text
from portamento.targets.folders import weight_file
from portamento.targets.graphs import ONNX_OPTIONS
from portamento.targets.target import Bundle, Job, Target, WeightFile
from portamento.targets.usage import IN_COREML, IN_ONNXRUNTIME, PRETRAINED

_COREML_OPTIONS: dict[str, Any] = PROGRAM_OPTIONS | {"normalize": bool, "quantize_all": bool}


def _refuse_causal(job: Job) -> None:
    assert job.model is not None
    if job.model.config.carried.get("is_causal"):
        raise PortamentoError(
            "this model's config has is_causal, and only transformers can hide later frames from its attention",
            "Use --to transformers, or remove that key if the model wasn't trained so.",
        )


def _plan_transformers(job: Job) -> Bundle:
    """A folder that `from_pretrained` loads."""
    assert job.model is not None
    model = write.with_head(job.model, job.options.get("head"))
    if model.config.head == "frames" and model.config.architecture == "hubert":
        raise PortamentoError(
            "transformers has no frame classifier for HuBERT",
            "Use --option head=ctc, or --set architecture=wav2vec2, which computes the same.",
        )
    plan = write.in_layout(model, "transformers")
    return Bundle(plan, [weight_file("transformers", plan.tensors, job)], *write.beside_the_weights(model, plan))


def _plan_torchaudio(job: Job) -> Bundle:
    """A state dict, and the arguments that build its model."""
    assert job.model is not None
    _refuse_causal(job)
    if beyond := torchaudio_files.limits(job.model.config):
        raise PortamentoError(f"torchaudio's model can't have {beyond[0]}", "Use --to transformers or --to flax.")
    plan = write.in_layout(job.model, "torchaudio")
    texts = {torchaudio_files.FILE: json_text(torchaudio_files.describe(job.model))}
    copies = transformers_files.language_model(job.model.config)
    return Bundle(plan, [WeightFile("model.pt", "torch", plan.tensors)], texts, copies)


def _beyond_transformers_flax(config: Config) -> str:
    beyond = {
        "norm-last models": not config.norm_first,
        "group-norm extractors": config.extractor_norm == "group",
        "HuBERT or WavLM": config.architecture != "wav2vec2",
        "a frame classifier": config.head == "frames",
    }
    return next((what for what, used in beyond.items() if used), "")


def _plan_flax(job: Job) -> Bundle:
    """A folder for our Flax NNX model, in the layout of transformers 4's Flax classes."""
    assert job.model is not None
    _refuse_causal(job)
    model = write.with_head(job.model, job.options.get("head"))
    plan = write.in_layout(model, "flax")
    if beyond := _beyond_transformers_flax(model.config):
        plan.notes.append(f"Load it with portamento.load_model: transformers 4 has no Flax class for {beyond}.")
    weights = WeightFile("flax_model.msgpack", "msgpack", plan.tensors)
    return Bundle(plan, [weights], *write.beside_the_weights(model, plan))


def _plan_onnx(job: Job) -> Bundle:
    require_onnx("--to onnx")
    from portamento.families.wav2vec2.onnx_export import plan

    assert job.model is not None
    _refuse_causal(job)
    bundle = plan(job)
    bundle.copies |= transformers_files.language_model(job.model.config)
    return bundle


def _plan_coreml(job: Job) -> Bundle:
    from portamento.families.wav2vec2.coreml_export import plan

    _refuse_causal(job)
    return plan(job)


EXPORTERS: tuple[Target, ...] = (
    Target("transformers", _plan_transformers, write.OPTIONS, shards=True, usage=PRETRAINED),
    Target("torchaudio", _plan_torchaudio),
    Target("flax", _plan_flax, write.OPTIONS),
    Target("onnx", _plan_onnx, ONNX_OPTIONS, runtime=True, streams=True, schemes=("int8",), usage=IN_ONNXRUNTIME),
    Target("coreml", _plan_coreml, _COREML_OPTIONS, runtime=True, schemes=("int8",), sealed=True, usage=IN_COREML),
)
