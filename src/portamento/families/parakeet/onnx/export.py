"""Plan a model's export to `onnx`, for onnx-asr, or to `sherpa-onnx`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.export import common_record, save_graphs
from portamento.backends.onnx.layers import Precision
from portamento.backends.onnx.quantise import CPU_NOTES, quantise, this_cpu
from portamento.backends.onnx.runner import OnnxRunner
from portamento.errors import PortamentoError
from portamento.families.parakeet.choosing import chosen, learned
from portamento.families.parakeet.config import Config
from portamento.families.parakeet.onnx import graphs
from portamento.families.parakeet.onnx.consumers import FILES, ONNX_ASR, TABLES
from portamento.families.parakeet.onnx.drive import GraphsRunner
from portamento.families.parakeet.onnx.network import Network
from portamento.formats.reading import read_file
from portamento.formats.scratch import Scratch
from portamento.formats.text import json_text
from portamento.measure.sensitivity import Choice
from portamento.model import CannotRun
from portamento.model.transducer import Transducer
from portamento.speech.transducing import decide, forced
from portamento.targets.graphs import calibration_feeds, lossy_scheme
from portamento.targets.target import Bundle, Job
from portamento.tasks import CTC, TRANSDUCER
from portamento.tensors import Array, Tensors

_BUILDERS: dict[str, Callable[[Network], Network]] = {
    "model.onnx": graphs.ctc,
    "encoder.onnx": graphs.encoder,
    "decoder.onnx": graphs.decoder,
    "joiner.onnx": graphs.joiner,
    "encoder-model.onnx": graphs.encoder,
    "decoder_joint-model.onnx": graphs.decoder_joint,
}


def _kind(config: Config) -> str:
    return config.transducer.kind if config.transducer else "ctc"


def _onnx_asr_config(config: Config) -> dict[str, Any]:
    settings = {
        "model_type": f"nemo-conformer-{_kind(config)}",
        "features_size": config.features.mels,
        "subsampling_factor": config.encoder.factor,
    }
    return settings | ({"max_tokens_per_step": config.transducer.most_symbols} if config.transducer else {})


def _sherpa_metadata(config: Config) -> dict[str, Any]:
    metadata = {
        "subsampling_factor": config.encoder.factor,
        "normalize_type": "per_feature" if config.features.normalised else "",
        "feat_dim": config.features.mels,
    }
    head = config.transducer
    if head is None:
        return metadata | {"model_type": "EncDecCTCModelBPE", "vocab_size": config.pieces + 1}
    return metadata | {
        "model_type": "EncDecRNNTBPEModel",
        "vocab_size": config.pieces,
        "pred_rnn_layers": head.layers,
        "pred_hidden": head.width,
        "url": head.kind,  # sherpa-onnx knows a TDT only by those letters here
    }


def _usage(target: str, config: Config) -> str:
    if target == ONNX_ASR:
        return f"onnx_asr.load_model('nemo-conformer-{_kind(config)}', {{port}})"
    call = "from_nemo_ctc({port/model.onnx}, {port/tokens.txt}"
    if config.transducer:
        files = "{port/encoder.onnx}, {port/decoder.onnx}, {port/joiner.onnx}, {port/tokens.txt}"
        call = f"from_transducer({files}, model_type='nemo_transducer'"
    return f"sherpa_onnx.OfflineRecognizer.{call}, feature_dim={config.features.mels})"


def _along_the_exact_path(transducer: Transducer, exact: Array) -> Callable[[Array], Array]:
    """From any (1, width, frames) to the tokens' logits, at the decisions that were made on the exact ones."""
    decisions = list(decide(transducer, [exact[0].T]))
    return lambda encoded: forced(transducer, encoded[0].T, decisions)[:, : transducer.rules.labels]


def _choose_int8(job: Job, config: Config, tensors: Tensors, cpu: str) -> tuple[Precision, Choice]:
    """Only the encoder is quantised. The predictor and the joint are small, and run once for each decision."""
    feeds = calibration_feeds(job, config.features.front_end(), ("audio_signal", "length"))
    feeds = [feed | {"audio_signal": np.ascontiguousarray(feed["audio_signal"].swapaxes(1, 2))} for feed in feeds]

    def build(precision: Precision) -> Network:
        return (graphs.encoder if config.rules else graphs.ctc)(Network(config, tensors, precision))

    if config.rules is None:
        return quantise(build, feeds, CTC, job.budget, cpu)
    with Scratch() as folder:
        path = Path(folder, FILES[ONNX_ASR, "transducer"][1])
        graphs.decoder_joint(Network(config, tensors, Precision())).graph.save(path)
        transducer = Transducer(GraphsRunner({path.name: OnnxRunner(read_file(path))}), config.rules)
        try:
            return quantise(build, feeds, TRANSDUCER, job.budget, cpu, partial(_along_the_exact_path, transducer))
        except CannotRun as error:
            raise PortamentoError(f"the model can't be run to measure int8: {error}", "Check its weights.") from error


def plan(target: str, job: Job) -> Bundle:
    model, canonical, reference = chosen(target, job)
    config: Config = model.config
    lossy = lossy_scheme(target, job, has_float16=True)
    bundle = Bundle(learned(canonical), [], {TABLES[target]: config._tokenizer.table(target)}, check=reference)
    if target == ONNX_ASR:
        bundle.texts["config.json"] = json_text(_onnx_asr_config(config))
    tensors, precision = bundle.plan.tensors, Precision()
    if lossy == "int8":
        cpu = job.options.get("cpu") or this_cpu()
        precision, bundle.choice = _choose_int8(job, config, tensors, cpu)
        bundle.plan.notes.append(CPU_NOTES[cpu])
    bundle.usage = _usage(target, config)
    record = common_record(model, target, job.options, lossy) | {"subsampling_factor": config.encoder.factor}
    record |= {"max_symbols": config.transducer.most_symbols} if config.transducer else {}

    def write(folder: Path) -> list[str]:
        built: dict[str, Graph] = {
            name: _BUILDERS[name](Network(config, tensors, precision, halved=lossy == "float16")).graph
            for name in FILES[target, config.heads[0]]
        }
        if target != ONNX_ASR:
            next(iter(built.values())).metadata |= _sherpa_metadata(config)
        save_graphs(built, record, folder)
        return []

    bundle.write = write
    return bundle
