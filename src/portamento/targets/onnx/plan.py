"""Plan an export to `onnx`, `sherpa-onnx` or `bpu`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.families import FAMILIES
from portamento.families.wav2vec2 import transformers_files
from portamento.families.wenet.family import streaming_of
from portamento.families.wenet.write import units_table
from portamento.formats.reading import read_file
from portamento.formats.text import json_text
from portamento.model import Model, LoadOptions
from portamento.speech.calibration import calibration_clips
from portamento.speech.features import network_inputs
from portamento.speech.stream import check_chunks
from portamento.targets.bpu import drive, lint
from portamento.targets.onnx import build
from portamento.backends.onnx.export import UNITS, VERSION, open_export
from portamento.backends.onnx.builder import MARK, Graph
from portamento.backends.onnx.layers import Precision
from portamento.backends.onnx.quantise import CPU_NOTES, quantise, this_cpu
from portamento.targets.target import Bundle, Job
from portamento.tensors import ops
from portamento.tensors.dtypes import FLOAT16

CHUNK_SIZE, LEFT_CHUNKS = 16, 4

_MOST_CACHED = 100_000  # frames; more is a slip, and would only exhaust memory
_OWN_OPTIONS = {"lengths": "wav2vec2", "normalize": "wav2vec2"}


def _chunks(target: str, job: Job, model: Model) -> tuple[int, int] | None:
    asked = job.chunk_size is not None or job.left_chunks is not None
    if model.family != "wenet" or job.options.get("streaming") is False:
        if asked:
            raise PortamentoError("--chunk-size and --left-chunks are for a streaming WeNet export", "Leave them out.")
        return None
    if target == "onnx" and not asked:
        return None
    size, left = (
        default if given is None else given
        for given, default in ((job.chunk_size, CHUNK_SIZE), (job.left_chunks, LEFT_CHUNKS))
    )
    shape = streaming_of(model.config)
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


def _check(target: str, job: Job, model: Model) -> None:
    for key, family in _OWN_OPTIONS.items():
        if key in job.options and model.family != family:
            raise PortamentoError(f"--option {key} is for {family} models", "Leave it out.")
    if job.dtype not in ("", "float32") and (job.dtype != "float16" or model.family != "wav2vec2" or job.quantize):
        raise PortamentoError(
            f"--to {target} can't be {job.dtype}{' and int8 at once' * job.quantize} for a {model.family} model",
            "wav2vec2 models can be float16 or int8, and WeNet models int8.",
        )
    if target == "sherpa-onnx" and model.vocabulary is None:
        raise PortamentoError(
            "sherpa-onnx needs the model's units, and they are not known", "Give them with --vocab FILE."
        )
    if target == "sherpa-onnx" and model.config.blank:
        raise PortamentoError(
            f"sherpa-onnx takes unit 0 for the blank, and this model's is {model.config.blank}", "Use --to onnx."
        )
    if target == "bpu" and not (
        model.config.history and model.config.width <= lint.RULES["operators"]["Add"]["channels"]
    ):
        raise PortamentoError(
            "the BPU's graph needs a causal conv module, and a width of at most 2,048", "Use --to onnx."
        )


def _texts(target: str, model: Model, options: dict[str, Any]) -> dict[str, str]:
    if model.family == "wenet":
        return {UNITS[target]: units_table(model)} if model.vocabulary else {}
    front_end = replace(model.audio, normalize=model.audio.normalize and not options.get("normalize"))
    files = {"preprocessor_config.json": transformers_files.describe_audio(model.config, front_end)}
    files |= transformers_files.describe_tokenizer(model.vocabulary) if model.vocabulary else {}
    return {name: json_text(settings) for name, settings in files.items()}


def plan(target: str, job: Job) -> Bundle:
    model = job.model
    assert model is not None
    _check(target, job, model)
    chunks, options, family = _chunks(target, job, model), dict(job.options), FAMILIES[model.family]
    if options.get("normalize") and not model.audio.normalize:
        raise PortamentoError("--option normalize was given, but this model takes its audio as it is", "Leave it out.")
    lossy = "int8" if job.quantize else "float16" * (job.dtype == "float16")
    ledger = family.canonical(model)
    unused = [name for name in ledger.tensors if name.endswith(("masked_spec_embed", "num_batches_tracked"))]
    ledger = ledger.without(unused, "used only in training")
    if target != "onnx":
        ledger = ledger.without(
            [name for name in ledger.tensors if name.startswith("decoder.")], f"{target} decodes by CTC alone"
        )
    bundle, precision = Bundle(ledger, [], _texts(target, model, options)), Precision()
    if lossy == "float16":
        for name, tensor in family.comparable(model).items():
            ops.cast(tensor, FLOAT16, name).read()  # refuses a weight that is out of range, by name
    if job.quantize:
        feeds = [
            network_inputs(model.audio, [clip]) for clip in calibration_clips(job.clips(), model.audio.sample_rate)
        ]
        feeds = [
            dict(zip(["audio"] if model.family == "wav2vec2" else ["x", "x_lens"], feed.values(), strict=True))
            for feed in feeds
        ]
        cpu, labelled = options.get("cpu") or this_cpu(), model.family == "wenet" or bool(model.config.head)
        precision, bundle.choice = quantise(
            lambda how: build.measuring_graph(model, how), feeds, labelled, job.budget, cpu
        )
        ledger.notes.append(CPU_NOTES[cpu])
    record = build.record_of(model, target, chunks, options, lossy)
    if target == "sherpa-onnx":
        ledger.notes.append(
            "sherpa-onnx's features differ from WeNet's: its filter bank ends 400 Hz below the Nyquist frequency, it "
            "keeps the frames at the edges, and offline it adds dither. Expect a slightly different transcript."
        )

    def write(folder: Path) -> list[str]:
        graphs = build.graphs_of(model, record, precision, lossy == "float16")
        for name, graph in graphs.items():
            graph.metadata[MARK] = json.dumps({"version": VERSION, "files": list(graphs)} | record)
            graph.save(folder / name)
        return _for_the_compiler(folder, graphs, model, job) if target == "bpu" else []

    bundle.write = write
    return bundle


def _for_the_compiler(folder: Path, graphs: dict[str, Graph], model: Model, job: Job) -> list[str]:
    export = open_export(read_file(folder / "encoder.onnx"), LoadOptions())
    side, clips = export.side(), job.clips()
    assert isinstance(side.runner, drive.BpuRunner) and side.streaming
    utterances = (network_inputs(model.audio, [clip.samples])["feats"][0] for clip in clips)
    samples = drive.write_calibration(folder, side.runner, side.streaming, utterances)
    shares = []
    for name, graph in graphs.items():
        stem = name.removesuffix(".onnx")
        (folder / f"config_{stem}.yaml").write_text(drive.mapper_config(stem, graph.metadata), encoding="utf-8")
        shares.append(f"{lint.lint(export.files[name]).bpu_share:.0%} of {name}")
    notes = [
        "The graphs were checked against the BPU's documented limits, and not compiled: Horizon's compiler is not "
        f"available. By those limits the BPU keeps {' and '.join(shares)}. See: portamento lint FILE --for xj3",
        f"Calibration data is {samples} chunks of {clips[0].name if len(clips) == 1 else f'{len(clips)} clips'}.",
    ]
    if samples < drive.SAMPLES:
        notes[-1] += f" For a good int8 model, give {drive.SAMPLES} chunks of your own audio: --audio or --manifest."
    misfits = {
        f"it subsamples by {model.config.stride}, not 8": model.config.stride != 8,
        "it has the extra input pos_emb": "pos_emb" in graphs["encoder.onnx"].metadata["input_name"],
    }
    if found := [what for what, used in misfits.items() if used]:
        notes.append(f"This no longer fits WeNet's BPU runtime: {', and '.join(found)}.")
    return notes
