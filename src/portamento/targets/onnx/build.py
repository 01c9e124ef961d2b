"""From a model and the options of an export to its graphs. `verify` builds them again from the same record."""

from dataclasses import asdict, replace
from typing import Any

from portamento.families import FAMILIES
from portamento.families.wenet import family as wenet
from portamento.model import Model
from portamento.families.wenet.bpu_graph import bpu_graphs
from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.layers import Layers, Precision
from portamento.families.wav2vec2.onnx_graph import Wav2Vec2Graph
from portamento.families.wenet.onnx_files import runtime_graphs, sherpa_graphs, whole_graph
from portamento.tensors.dtypes import FLOAT16, FLOAT32


def record_of(
    model: Model, target: str, chunks: tuple[int, int] | None, options: dict[str, Any], lossy: str
) -> dict[str, Any]:
    config = model.config
    record: dict[str, Any] = {
        "target": target,
        "family": model.family,
        "options": options,
        "lossy": lossy,
        "front_end": asdict(model.audio),
    }
    if model.family == "wav2vec2":
        return record | {
            "least_samples": config.least_samples,
            "hop_samples": config.hop_samples,
            "labelled": bool(config.head),
        }
    streaming = replace(
        wenet.streaming_of(config), fixed=chunks, refusal="" if chunks else "it was exported for whole utterances"
    )
    record |= {
        "least_samples": wenet.least_samples(model),
        "hop_samples": wenet.hop_samples(model),
        "streaming": asdict(streaming),
    }
    return record | {
        key: getattr(config, key) for key in ("units", "blank", "sos", "eos", "reverse_weight", "positions")
    }


def measuring_graph(model: Model, precision: Precision) -> Layers:
    """One graph from a clip to the model's scores, with every product that an export may quantise."""
    tensors = FAMILIES[model.family].comparable(model)
    return (Wav2Vec2Graph if model.family == "wav2vec2" else whole_graph)(model.config, tensors, precision)


def graphs_of(model: Model, record: dict[str, Any], precision: Precision, half: bool = False) -> dict[str, Graph]:
    config, tensors, options = model.config, FAMILIES[model.family].comparable(model), record["options"]
    if model.family == "wav2vec2":
        eps = record["front_end"]["normalize_eps"] if options.get("normalize") else None
        built = Wav2Vec2Graph(
            config, tensors, precision, FLOAT16 if half else FLOAT32, options.get("lengths", False), eps
        )
        return {"model.onnx": built.graph}
    fixed = record["streaming"]["fixed"]
    chunks = (fixed[0], fixed[1]) if fixed else None
    if record["target"] == "bpu":
        assert chunks is not None
        return bpu_graphs(config, tensors, chunks, options.get("layer_norm") == "conv")
    return (sherpa_graphs if record["target"] == "sherpa-onnx" else runtime_graphs)(config, tensors, precision, chunks)
