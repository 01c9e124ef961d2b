"""Plan a Whisper model's export to `onnx` or `sherpa-onnx`."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.export import common_record, save_graphs
from portamento.errors import PortamentoError
from portamento.families.whisper.config import Config
from portamento.families.whisper.onnx_export import optimum, sherpa
from portamento.families.whisper.onnx_export.int8 import Int8Weights
from portamento.families.whisper.onnx_export.network import ACTIVATIONS, Network
from portamento.families.whisper.onnx_export.weights import Float16Weights, FloatWeights
from portamento.families.whisper.openai_limits import refuse_other_features
from portamento.families.whisper.source import canonical_of, generation_of, require_ids
from portamento.families.whisper.standard import tokenizer_of
from portamento.families.whisper.transformers.files import CONFIG, folder_files, tokenizer_files
from portamento.formats.text import json_text
from portamento.recipes.ledger import Plan
from portamento.targets.graphs import lossy_scheme, refuse_chunks
from portamento.targets.target import Bundle, Job

_WEIGHTS = {"": FloatWeights, "float16": Float16Weights, "int8": Int8Weights}
_IN_TRANSFORMERS_JS = {"": ("fp32", ""), "float16": ("fp16", "_fp16"), "int8": ("q8", "_quantized")}
"""Its name for each precision, and the suffix of the files that it then loads."""


class _Export:
    """What the two targets share."""

    def __init__(self, job: Job, target: str) -> None:
        assert job.model is not None
        self.config: Config = job.model.config
        self.lossy = lossy_scheme(target, job, has_float16=True)
        refuse_chunks(job)
        self.plan: Plan = canonical_of(job)
        if self.config.activation not in ACTIVATIONS:
            raise PortamentoError(
                f"this model's activation is {self.config.activation}, which --to {target} doesn't have",
                f"It has {', '.join(ACTIVATIONS)}. Use --to transformers.",
            )
        self.word_times = bool(job.options.get("word_times"))
        self._record = common_record(job.model, target, job.options, self.lossy)
        if self.lossy == "float16":
            self.plan.notes.append("Weights are stored as float16, and onnxruntime widens them as it loads them.")

    def network(self) -> Network:
        """In a graph of its own."""
        graph = Graph()
        graph.data_suffix = "_data"  # the only name that transformers.js fetches
        return Network(self.config, _WEIGHTS[self.lossy](graph, self.plan.tensors))

    def writer(self, graphs: Mapping[str, Graph], subfolder: str = "") -> Callable[[Path], list[str]]:
        def write(folder: Path) -> list[str]:
            (folder / subfolder).mkdir(exist_ok=True)
            save_graphs(graphs, self._record, folder / subfolder)
            return []

        return write


def plan_optimum(job: Job) -> Bundle:
    export = _Export(job, "onnx")
    texts, copies, notes = folder_files(job)
    dtype, suffix = _IN_TRANSFORMERS_JS[export.lossy]
    graphs = {
        f"encoder_model{suffix}.onnx": optimum.encoder_graph(export.network()),
        f"decoder_model_merged{suffix}.onnx": optimum.decoder_graph(export.network(), export.word_times),
    }
    # Left to itself, transformers.js looks for float32 files in Node, and for int8 ones in a browser.
    loading: dict[str, Any] = {"dtype": dtype}
    if large := [name for name, graph in graphs.items() if graph.needs_data_file]:
        loading["use_external_data_format"] = dict.fromkeys(large, True)
        notes.append(f"Keep {' and '.join(f'{name}_data' for name in large)} beside the graphs: weights are in there.")
    texts[CONFIG] = json_text(json.loads(texts[CONFIG]) | {"transformers.js_config": loading})
    if not export.word_times:
        notes.append("For word times in transformers.js, add --option word_times=true.")
    export.plan.notes += notes
    return Bundle(export.plan, [], texts, copies, write=export.writer(graphs, "onnx"))


def _sherpa_notes(config: Config, word_times: bool) -> list[str]:
    notes = ["The lists of suppressed tokens are left out: sherpa-onnx has no place for them."]
    generation = config.generation
    asked = [f'language="{generation.language}"'] if generation.language else []
    if generation.translate:
        asked.append('task="translate"')
    if asked:
        notes.append(f"sherpa-onnx's files can't fix a language or a task. Give it {' and '.join(asked)}.")
    if not word_times:
        notes.append("Alignment heads are left out. For token times in sherpa-onnx, add --option word_times=true.")
    return notes


def plan_sherpa(job: Job) -> Bundle:
    assert job.model is not None
    export = _Export(job, "sherpa-onnx")
    config = export.config
    refuse_other_features(config, "sherpa-onnx", "Use --to onnx or --to transformers, which have a setting for it.")
    ids = require_ids(job)
    tokenizer = tokenizer_of(job.model)
    timing_heads: sherpa.Heads = ()
    if export.word_times:
        generation, notes = generation_of(job)
        timing_heads = generation.alignment_heads or ()
        export.plan.notes += [note for note in notes if "alignment heads" in note]
    encoder = sherpa.encoder_graph(export.network())
    encoder.metadata |= sherpa.metadata(config, ids, tokenizer, timing_heads)
    graphs = {"encoder.onnx": encoder, "decoder.onnx": sherpa.decoder_graph(export.network(), timing_heads)}
    _, _, tokenizer_notes = tokenizer_files(job.model)
    export.plan.notes += tokenizer_notes + _sherpa_notes(config, export.word_times)
    texts = {"tokens.txt": sherpa.tokens_table(tokenizer, ids)}
    return Bundle(export.plan, [], texts, write=export.writer(graphs), usage=_sherpa_usage(config))


def _sherpa_usage(config: Config) -> str:
    """Its default is English. With an empty language it detects one."""
    files = "{port/encoder.onnx}, {port/decoder.onnx}, {port/tokens.txt}"
    task = ", task='translate'" if config.generation.translate else ""
    return f"sherpa_onnx.OfflineRecognizer.from_whisper({files}, language={config.generation.language or ''!r}{task})"
