"""Plan a Whisper model's export to `onnx` or `sherpa-onnx`."""

from collections.abc import Callable, Mapping
from pathlib import Path

from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.export import common_record, save_graphs
from portamento.errors import PortamentoError
from portamento.families.whisper.config import Config
from portamento.families.whisper.onnx_export import optimum, sherpa
from portamento.families.whisper.onnx_export.network import Network
from portamento.families.whisper.onnx_export.weights import FloatWeights
from portamento.families.whisper.source import canonical_of
from portamento.families.whisper.standard import tokenizer_of
from portamento.recipes.ledger import Plan
from portamento.targets.target import Bundle, Job


def _network(job: Job, canonical: Plan) -> Network:
    """In a graph of its own."""
    assert job.model is not None
    if job.dtype not in ("", "float32"):
        raise PortamentoError(f"Whisper's ONNX graphs can't be {job.dtype}", "Leave --dtype out.")
    graph = Graph()
    graph.data_suffix = "_data"  # the only name that transformers.js fetches
    return Network(job.model.config, FloatWeights(graph, canonical.tensors))


def _writer(job: Job, target: str, graphs: Mapping[str, Graph], subfolder: str = "") -> Callable[[Path], list[str]]:
    assert job.model is not None
    record = common_record(job.model, target, job.options, job.quantize)

    def write(folder: Path) -> list[str]:
        (folder / subfolder).mkdir(exist_ok=True)
        save_graphs(graphs, record, folder / subfolder)
        return []

    return write


def plan_optimum(job: Job) -> Bundle:
    canonical = canonical_of(job)
    graphs = {
        "encoder_model.onnx": optimum.encoder_graph(_network(job, canonical)),
        "decoder_model_merged.onnx": optimum.decoder_graph(
            _network(job, canonical), job.options.get("word_times", False)
        ),
    }
    copies = {path.name: path for path in job.checkpoint.path.parent.glob("*.json")}
    return Bundle(canonical, [], {}, copies, write=_writer(job, "onnx", graphs, "onnx"))


def plan_sherpa(job: Job) -> Bundle:
    assert job.model is not None
    config: Config = job.model.config
    canonical = canonical_of(job)
    ids = config.ids
    assert ids is not None
    tokenizer = tokenizer_of(job.model)
    graphs = {
        "encoder.onnx": sherpa.encoder_graph(_network(job, canonical)),
        "decoder.onnx": sherpa.decoder_graph(_network(job, canonical)),
    }
    graphs["encoder.onnx"].metadata |= sherpa.metadata(config, ids, tokenizer)
    texts = {"tokens.txt": sherpa.tokens_table(tokenizer, ids)}
    return Bundle(canonical, [], texts, write=_writer(job, "sherpa-onnx", graphs))
