"""The graphs that WeNet's runtime and sherpa-onnx read, with their names, orders and metadata."""

import numpy as np

from portamento.backends.onnx.builder import Graph, Value
from portamento.backends.onnx.layers import Precision
from portamento.families.wenet.config import Config
from portamento.families.wenet.onnx_graph import WenetGraph
from portamento.tensors import Tensors


def _metadata(config: Config, chunks: tuple[int, int] | None) -> dict[str, object]:
    return {
        "output_size": config.width,
        "num_blocks": config.encoder.layers,
        "head": config.encoder.heads,
        "cnn_module_kernel": config.kernel or 1,
        "right_context": config.right_context,
        "chunk_size": chunks[0] if chunks else -1,
        "left_chunks": chunks[1] if chunks else -1,
    }


def _cache_shapes(config: Config, frames: str) -> tuple[list[int | str], list[int | str]]:
    stack = config.encoder
    return [stack.layers, stack.heads, frames, 2 * config.width // stack.heads], [
        stack.layers,
        1,
        config.width,
        config.history or "history",
    ]


def runtime_graphs(
    config: Config, tensors: Tensors, precision: Precision, chunks: tuple[int, int] | None
) -> dict[str, Graph]:
    encoder, head = WenetGraph(config, tensors, precision), WenetGraph(config, tensors, precision)
    graph, shapes = encoder.graph, _cache_shapes(config, "cached")
    chunk, offset = graph.input("chunk", [1, "time", config.mels]), graph.input("offset", [], np.int64)
    required = graph.input("required_cache_size", [], np.int64)
    att_cache, cnn_cache = graph.input("att_cache", shapes[0]), graph.input("cnn_cache", shapes[1])
    # The runtime has a mask to send only when the left context is limited.
    mask = graph.input("att_mask", [1, 1, "keys"], bool) if chunks and chunks[1] > 0 else None
    results = encoder.step(chunk, offset, required, att_cache, cnn_cache, mask)
    frames: list[int | str] = [1, "frames", config.width]
    for name, value, shape in zip(
        ("output", "r_att_cache", "r_cnn_cache"), results, (frames, *_cache_shapes(config, "kept")), strict=True
    ):
        graph.output(name, value, shape)
    head.graph.output("probs", head.ctc(head.graph.input("hidden", frames)), [1, "frames", config.units])
    graphs = {"encoder.onnx": graph, "ctc.onnx": head.graph}
    if config.decoder:
        graphs["decoder.onnx"] = _decoder(config, tensors)
    for one in graphs.values():
        one.metadata |= _metadata(config, chunks) | {"subsampling_rate": config.stride, "sos_symbol": config.sos}
        one.metadata |= {"eos_symbol": config.eos, "is_bidirectional_decoder": int(config.reverse_layers is not None)}
    return graphs


def _decoder(config: Config, tensors: Tensors) -> Graph:
    """Always in float: it runs once an utterance."""
    built = WenetGraph(config, tensors, Precision())
    graph = built.graph
    hyps, lengths = (
        graph.input("hyps", ["hypotheses", "steps"], np.int64),
        graph.input("hyps_lens", ["hypotheses"], np.int64),
    )
    memory = graph.input("encoder_out", [1, "frames", config.width])
    (path, depth), *backwards = config.decoders().items()
    shape: list[int | str] = ["hypotheses", "steps", config.units]
    graph.output("score", built.decoder(path, depth, hyps, memory), shape)
    if not backwards:
        graph.output("r_score", graph.op("Identity", 0.0), [])
        return graph
    steps = graph.op("Range", 0, hyps.length(1), 1)
    mirror = lengths.reshape(-1, 1) - steps
    reverse = mirror.apply("Greater", 0).apply(
        "Where", hyps.apply("GatherElements", mirror.apply("Clip", 0, hyps.length(1) - 1), axis=1), config.eos
    )
    graph.output(
        "r_score", built.decoder(*backwards[0], steps.apply("Equal", 0).apply("Where", hyps, reverse), memory), shape
    )
    return graph


def whole_graph(config: Config, tensors: Tensors, precision: Precision) -> WenetGraph:
    built = WenetGraph(config, tensors, precision)
    graph = built.graph
    hidden, frames = built.whole(
        graph.input("x", ["batch", "time", config.mels]), graph.input("x_lens", ["batch"], np.int64)
    )
    graph.output("log_probs", built.ctc(hidden), ["batch", "frames", config.units])
    graph.output("log_probs_lens", frames, ["batch"], np.int64)
    return built


def sherpa_graphs(
    config: Config, tensors: Tensors, precision: Precision, chunks: tuple[int, int] | None
) -> dict[str, Graph]:
    graphs = {"model.onnx": whole_graph(config, tensors, precision).graph}
    if chunks:
        built = WenetGraph(config, tensors, precision)
        graph, shapes = built.graph, _cache_shapes(config, "cached")

        def scalar(name: str) -> Value:
            return graph.input(name, [1], np.int64).apply("Squeeze")

        given = graph.input("x", [1, "time", config.mels]), scalar("offset"), scalar("required_cache_size")
        caches = graph.input("attn_cache", shapes[0]), graph.input("conv_cache", shapes[1])
        hidden, att_cache, cnn_cache = built.step(*given, *caches, graph.input("attn_mask", [1, 1, "keys"], bool))
        graph.output("log_probs", built.ctc(hidden), [1, "frames", config.units])
        graph.output("next_att_cache", att_cache, _cache_shapes(config, "kept")[0])
        graph.output("next_conv_cache", cnn_cache, shapes[1])
        graphs["model-streaming.onnx"] = graph
    for graph in graphs.values():
        graph.metadata |= _metadata(config, chunks) | {"model_type": "wenet_ctc", "version": 1}
        graph.metadata |= {"subsampling_factor": config.stride, "vocab_size": config.units}
    return graphs
