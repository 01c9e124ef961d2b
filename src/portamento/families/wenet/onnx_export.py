"""Plan a WeNet model's export to `onnx`, `sherpa-onnx` or `bpu`."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from portamento.backends.onnx import xj3
from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.export import common_record, save_graphs
from portamento.backends.onnx.layers import Precision
from portamento.backends.onnx.quantise import CPU_NOTES, quantise, this_cpu
from portamento.errors import PortamentoError
from portamento.families.wenet import bpu_drive, consumers, keys
from portamento.families.wenet.bpu_graph import bpu_graphs
from portamento.families.wenet.config import Config
from portamento.families.wenet.family import WenetFamily, hop_samples, least_samples, streaming_of
from portamento.families.wenet.onnx_artifact import UNITS, open_graph
from portamento.families.wenet.onnx_files import runtime_graphs, sherpa_graphs, whole_graph
from portamento.families.wenet.onnx_interface import REVISION
from portamento.families.wenet.write import units_table
from portamento.formats.reading import read_file
from portamento.model import LoadOptions, Model
from portamento.recipes.ledger import Plan
from portamento.speech.features import network_inputs
from portamento.speech.stream import check_chunks
from portamento.targets.graphs import calibration_feeds, lossy_scheme, refuse_chunks
from portamento.targets.target import Bundle, Job
from portamento.tasks import CTC

CHUNK_SIZE, LEFT_CHUNKS = 16, 4

_MOST_CACHED = 100_000  # frames; more is a slip, and would only exhaust memory


def _chunks(target: str, job: Job, config: Config) -> tuple[int, int] | None:
    """The chunk size and the left chunks, or None for whole utterances."""
    if job.options.get("streaming") is False:
        refuse_chunks(job)
        return None
    if target == "onnx" and job.chunk_size is None and job.left_chunks is None:
        return None
    size = CHUNK_SIZE if job.chunk_size is None else job.chunk_size
    left = LEFT_CHUNKS if job.left_chunks is None else job.left_chunks
    shape = streaming_of(config)
    if shape.refusal and target != "onnx":
        whole = "--option streaming=false" if target == "sherpa-onnx" else "--to onnx"
        raise PortamentoError(f"this model can't stream: {shape.refusal}", f"For whole utterances, use {whole}.")
    check_chunks(shape, size, left)
    if (left < 1 and target != "onnx") or size * max(left, 1) > _MOST_CACHED:
        raise PortamentoError(
            f"--to {target} can't hold --left-chunks {left} of {size} frames: its cache has a fixed size",
            f"Give at least 1, and no more than {_MOST_CACHED:,} frames in all.",
        )
    return size, left


def _check_model(target: str, model: Model) -> None:
    config: Config = model.config
    if target == "sherpa-onnx" and model.vocabulary is None:
        raise PortamentoError(
            "sherpa-onnx needs the model's units, and they are not known", "Give them with --vocab FILE."
        )
    if target == "sherpa-onnx" and config.blank:
        raise PortamentoError(
            f"sherpa-onnx takes unit 0 for the blank, and this model's is {config.blank}", "Use --to onnx."
        )
    if target == "bpu" and (not config.history or config.width > xj3.RULES["operators"]["Add"]["channels"]):
        raise PortamentoError(
            "the BPU's graph needs a causal conv module, and a width of at most 2,048", "Use --to onnx."
        )


def _ledger(target: str, model: Model) -> Plan:
    ledger = WenetFamily().canonical(model)
    counters = [name for name in ledger.tensors if name.endswith("num_batches_tracked")]
    ledger = ledger.without(counters, "used only in training")
    if target == "onnx":
        return ledger
    decoders = [name for name in ledger.tensors if name.startswith("decoder.")]
    return ledger.without(decoders, f"{target} decodes by CTC alone")


def _record(model: Model, chunks: tuple[int, int] | None) -> dict[str, Any]:
    """What it takes to drive the graphs without their source."""
    config: Config = model.config
    refusal = "" if chunks else "it was exported for whole utterances"
    streaming = asdict(replace(streaming_of(config), fixed=chunks, refusal=refusal))
    del streaming["only"]  # it follows from the files, and version 1 has no key for it
    record = {"least_samples": least_samples(model), "hop_samples": hop_samples(model), "streaming": streaming}
    tokenizer = config._tokenizer
    record |= {
        "tokenizer": tokenizer.kind,
        "tokenizer_stated": tokenizer.stated,
        "connect_symbol": tokenizer.connect_symbol,
    }
    record["revision"] = REVISION
    return record | {
        key: getattr(config, key) for key in ("units", "blank", "sos", "eos", "reverse_weight", "positions")
    }


def plan(target: str, job: Job) -> Bundle:
    model = job.model
    assert model is not None
    config: Config = model.config
    for key in ("lengths", "normalize"):
        if key in job.options:
            raise PortamentoError(f"--option {key} is for wav2vec2 models", "Leave it out.")
    lossy = lossy_scheme(target, job, has_float16=False)
    _check_model(target, model)
    chunks = _chunks(target, job, config)

    tensors = WenetFamily().comparable(model)
    bundle = Bundle(_ledger(target, model), [], {UNITS[target]: units_table(model)} if model.vocabulary else {})
    if target == "sherpa-onnx" and chunks:
        files = "{port/tokens.txt}, {port/model-streaming.onnx}"
        sizes = f"chunk_size={chunks[0]}, num_left_chunks={chunks[1]}"
        bundle.usage = f"sherpa_onnx.OnlineRecognizer.from_wenet_ctc({files}, {sizes})"
    precision = Precision()
    if lossy:
        cpu = job.options.get("cpu") or this_cpu()
        feeds = calibration_feeds(job, model.audio, ("x", "x_lens"))
        precision, bundle.choice = quantise(partial(whole_graph, config, tensors), feeds, CTC, job.budget, cpu)
        bundle.plan.notes.append(CPU_NOTES[cpu])
    record = common_record(model, target, job.options, lossy) | _record(model, chunks)
    bundle.plan.notes += [*consumers.feature_notes(target, model.audio), *consumers.stream_notes(record)]
    bundle.plan.notes += consumers.tokenizer_notes(config._tokenizer)
    training = [key for key in ("dataset_conf", "collate_conf") if key in config._settings]
    left_out = [f"{key} (but for its features)" for key in training] + keys.left_out(config._settings, {})
    bundle.plan.notes += keys.left_out_notes(left_out)

    def write(folder: Path) -> list[str]:
        if target != "bpu":
            build = sherpa_graphs if target == "sherpa-onnx" else runtime_graphs
            save_graphs(build(config, tensors, precision, chunks), record, folder)
            return []
        assert chunks is not None
        graphs = bpu_graphs(config, tensors, chunks, job.options.get("layer_norm") == "conv")
        save_graphs(graphs, record, folder)
        return _write_for_the_compiler(folder, graphs, model, job)

    bundle.write = write
    return bundle


def _write_for_the_compiler(folder: Path, graphs: dict[str, Graph], model: Model, job: Job) -> list[str]:
    """The BPU compiler's calibration data and configs. Returns the notes."""
    export = open_graph(read_file(folder / "encoder.onnx"), LoadOptions())
    assert export is not None
    loaded = export.load()
    assert isinstance(loaded.runner, bpu_drive.BpuRunner) and loaded.streaming
    clips = job.clips()
    utterances = (network_inputs(model.audio, [clip.samples])["feats"][0] for clip in clips)
    samples = bpu_drive.write_calibration(folder, loaded.runner, loaded.streaming, utterances)
    shares = []
    for name, graph in graphs.items():
        stem = name.removesuffix(".onnx")
        (folder / f"config_{stem}.yaml").write_text(bpu_drive.mapper_config(stem, graph.metadata), encoding="utf-8")
        shares.append(f"{xj3.lint(read_file(folder / name)).bpu_share:.0%} of {name}")
    notes = [
        "The graphs were checked against the BPU's documented limits, and not compiled: Horizon's compiler is not "
        f"available. By those limits the BPU keeps {' and '.join(shares)}. See: portamento lint FILE --for xj3",
        f"Calibration data is {samples} chunks of {clips[0].name if len(clips) == 1 else f'{len(clips)} clips'}.",
    ]
    if samples < bpu_drive.SAMPLES:
        notes[-1] += (
            f" For a good int8 model, give {bpu_drive.SAMPLES} chunks of your own audio: --audio or --manifest."
        )
    misfits = {
        f"it subsamples by {model.config.stride}, not 8": model.config.stride != 8,
        "it has the extra input pos_emb": "pos_emb" in graphs["encoder.onnx"].metadata["input_name"],
    }
    if found := [what for what, used in misfits.items() if used]:
        notes.append(f"This no longer fits WeNet's BPU runtime: {', and '.join(found)}.")
    return notes
