"""Plan a wav2vec2 model's export to `onnx`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from portamento.backends.onnx.export import common_record, save_graphs
from portamento.backends.onnx.layers import Precision
from portamento.backends.onnx.quantise import CPU_NOTES, quantise, this_cpu
from portamento.errors import PortamentoError
from portamento.families.wav2vec2 import transformers_files
from portamento.families.wav2vec2.config import MASK_EMBEDDING, Config
from portamento.families.wav2vec2.family import Wav2Vec2Family
from portamento.families.wav2vec2.onnx_graph import Wav2Vec2Graph
from portamento.formats.text import json_text
from portamento.model import Model
from portamento.targets.graphs import calibration_feeds, lossy_scheme, refuse_chunks
from portamento.targets.target import Bundle, Job
from portamento.tasks import CTC, SIGNAL
from portamento.tensors import ops
from portamento.tensors.dtypes import FLOAT16, FLOAT32


def _texts(model: Model, normalises: bool) -> dict[str, str]:
    front_end = replace(model.audio, normalize=model.audio.normalize and not normalises)
    files = {"preprocessor_config.json": transformers_files.describe_audio(model.config, front_end)}
    if model.vocabulary:
        files |= transformers_files.describe_tokenizer(model.vocabulary, model.config)
    return {name: json_text(settings) for name, settings in files.items()}


def plan(job: Job) -> Bundle:
    model = job.model
    assert model is not None
    config: Config = model.config
    lossy = lossy_scheme("onnx", job, has_float16=True)
    refuse_chunks(job)
    normalises = bool(job.options.get("normalize"))
    if normalises and not model.audio.normalize:
        raise PortamentoError("--option normalize was given, but this model takes its audio as it is", "Leave it out.")

    family = Wav2Vec2Family()
    tensors = family.comparable(model)
    ledger = family.canonical(model).without([MASK_EMBEDDING], "used only in training")
    bundle = Bundle(ledger, [], _texts(model, normalises))
    precision = Precision()
    if lossy == "float16":
        for name, tensor in tensors.items():
            ops.cast(tensor, FLOAT16, name).read()  # refuses a weight that is out of range, by name
    if lossy == "int8":
        cpu = job.options.get("cpu") or this_cpu()
        feeds = calibration_feeds(job, model.audio, ("audio",))
        task = CTC if config.head else SIGNAL
        precision, bundle.choice = quantise(partial(Wav2Vec2Graph, config, tensors), feeds, task, job.budget, cpu)
        ledger.notes.append(CPU_NOTES[cpu])
    record = common_record(model, "onnx", job.options, lossy) | {
        "least_samples": config.least_samples,
        "hop_samples": config.hop_samples,
        "labelled": bool(config.head),
    }

    def write(folder: Path) -> list[str]:
        dtype = FLOAT16 if lossy == "float16" else FLOAT32
        eps = model.audio.normalize_eps if normalises else None
        built = Wav2Vec2Graph(config, tensors, precision, dtype, job.options.get("lengths", False), eps)
        save_graphs({"model.onnx": built.graph}, record, folder)
        return []

    bundle.write = write
    return bundle
