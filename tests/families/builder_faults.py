"""Mistakes that a graph builder could make, and a script that converts with each. It must not import torch."""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

import portamento
from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.layers import INT8_FRAMES, Layers
from portamento.families.wav2vec2.onnx_graph import Wav2Vec2Graph
from portamento.families.wenet import bpu_graph, onnx_export, onnx_files
from portamento.families.wenet.bpu_graph import BpuGraph
from portamento.families.wenet.onnx_graph import EncoderPlan, WenetGraph


def wrapped(owner, name, wrapper):
    """`wrapper` gets the original, and then its arguments."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments, **named: wrapper(original, *arguments, **named))


def misread(ending, change):
    return wrapped(
        Layers, "read", lambda read, self, name: (change if name.endswith(ending) else np.array)(read(self, name))
    )


def lost(ending):
    return wrapped(Layers, "has", lambda has, self, name: has(self, name) and not name.endswith(ending))


def skipped(owner, ending):
    return wrapped(
        owner, "norm", lambda norm, self, path, x, eps: x if path.endswith(ending) else norm(self, path, x, eps)
    )


def exchanged(owner, method, first, second):
    """Both the weights and the nodes' names, so only the wiring shows it."""

    def other(path):
        for ending, replacement in ((first, second), (second, first)):
            if path.endswith(ending):
                return path.removesuffix(ending) + replacement
        return path

    return wrapped(owner, method, lambda call, self, path, *rest: call(self, other(path), *rest))


def query_for_key(together, self, name, paths, x):
    return together(self, name, [paths[1], paths[0], paths[2]], x)


def unused_result(norm, self, path, x, eps):
    normed = norm(self, path, x, eps)
    return x if path == "encoder.layers.1.final_layer_norm" else normed


def stray_weight(norm, self, path, x, eps):
    normed = norm(self, path, x, eps)
    return (
        normed * self.graph.constant("stray", np.full_like(self.read(f"{path}.weight"), 1.001))
        if "1" in path
        else normed
    )


def taps_reversed(windows, self, length, kernel, stride=1):
    return self.graph.op("Range", 0, length - (kernel - 1), stride).reshape(-1, 1) + np.arange(kernel)[::-1]


def mean_forgotten(terms, self, path):
    return terms(self, path)[0], self.read(f"{path}.bias")


def halves_exchanged(split, self, x, axis, parts):
    return split(self, x, axis, parts)[:: -1 if parts == 2 else 1]


def smoothing_forgotten(int8, self, name, matrix, *rest):
    smoothing = self.graph.constants.get(f"{name}.by", np.ones(1, np.float32))
    return int8(self, name, matrix * smoothing[:, None], *rest)


def all_smoothed(quantise, *arguments):
    precision, choice = quantise(*arguments)
    return replace(precision, schemes=dict.fromkeys(precision.schemes, INT8_FRAMES)), choice


def last_piece_lost(spans, length, most):
    pieces = spans(length, most)
    return pieces[:-1] if most == bpu_graph.LIMITS["kernel"] and length == 15 else pieces


def mask_inverted(softmax, self, scores, seen):
    return softmax(self, scores, seen.apply("Not"))


def share_kept(softmax, self, scores, seen):
    return seen.apply("Where", scores, scores.apply("ReduceMin")).apply("Softmax", axis=3)


def other_name(output, self, name, *rest):
    return output(self, "scores" if name in ("logits", "probs") else name, *rest)


def more_context(metadata, config, chunks):
    return metadata(config, chunks) | {"right_context": config.right_context + 1}


NONE = {"none": lambda: []}
IN_LAYERS = {
    "queries for keys": lambda: [wrapped(Layers, "together", query_for_key)],
    "taps reversed": lambda: [wrapped(Layers, "windows", taps_reversed)],
}
WAV2VEC2 = (
    NONE
    | IN_LAYERS
    | {
        "a square matrix transposed": lambda: [misread("1.attention.out_proj.weight", np.transpose)],
        "a kernel flipped": lambda: [misread("2.conv.weight", lambda weight: weight[..., ::-1])],
        "a lost bias": lambda: [lost("0.feed_forward.output_dense.bias")],
        "a dropped layer": lambda: [skipped(Wav2Vec2Graph, "1.final_layer_norm")],
        "a layer whose result is not used": lambda: [wrapped(Wav2Vec2Graph, "norm", unused_result)],
        "two norms exchanged": lambda: [
            exchanged(Wav2Vec2Graph, "norm", "layers.1.layer_norm", "layers.1.final_layer_norm")
        ],
        "a weight from nowhere": lambda: [wrapped(Wav2Vec2Graph, "norm", stray_weight)],
        "gates summed in the wrong fours": lambda: [misread("rel_pos_linear.weight", lambda rows: np.roll(rows, 1, 0))],
        "another output name": lambda: [wrapped(Graph, "output", other_name)],
    }
)
IN_WENET = NONE | {
    "a square matrix transposed": lambda: [misread("1.self_attn.linear_out.weight", np.transpose)],
    "time for frequency": lambda: [misread("embed.conv.2.weight", lambda weight: weight.swapaxes(2, 3))],
    "a lost bias": lambda: [lost("0.feed_forward.w_2.bias")],
    "a wrong fold": lambda: [wrapped(EncoderPlan, "batch_norm_terms", mean_forgotten)],
}
WENET = (
    IN_WENET
    | IN_LAYERS
    | {
        "a dropped layer": lambda: [skipped(WenetGraph, "0.norm_final")],
        "two norms exchanged": lambda: [exchanged(WenetGraph, "norm", "norm_mha", "norm_ff")],
        "halves exchanged": lambda: [wrapped(Layers, "split", halves_exchanged)],
        "wrong metadata": lambda: [wrapped(onnx_files, "_metadata", more_context)],
    }
)
BPU = IN_WENET | {
    "queries for keys": lambda: [exchanged(BpuGraph, "linear", "linear_q", "linear_k")],
    "keys for values": lambda: [exchanged(BpuGraph, "linear", "linear_k", "linear_v")],
    "a dropped layer": lambda: [skipped(BpuGraph, "0.norm_final")],
    "a mask that keeps what it should hide": lambda: [wrapped(BpuGraph, "masked_softmax", mask_inverted)],
    "hidden keys that keep their share": lambda: [wrapped(BpuGraph, "masked_softmax", share_kept)],
    "a piece of a kernel lost": lambda: [wrapped(bpu_graph, "spans", last_piece_lost)],
    "another output name": lambda: [wrapped(Graph, "output", other_name)],
}
SMOOTHED = {
    "none, smoothed": lambda: [wrapped(onnx_export, "quantise", all_smoothed)],
    "smoothing left out of the matrix": lambda: [
        wrapped(onnx_export, "quantise", all_smoothed),
        wrapped(Layers, "_int8", smoothing_forgotten),
    ],
}


def chosen(faults, *names):
    return NONE | {name: faults[name] for name in names}


USUAL = ("a square matrix transposed", "queries for keys", "a lost bias")
CHUNKS = {"chunk_size": 4, "left_chunks": 2}
INT8 = {"quantize": "int8", "budget": 0.9}
EXPORTS = {  # the source, the target, its options, and the faults
    "wav2vec2": ("wavlm", "onnx", {}, WAV2VEC2),
    "wav2vec2 float16": ("wavlm", "onnx", {"dtype": "float16"}, chosen(WAV2VEC2, *USUAL)),
    "wav2vec2 int8": ("wavlm", "onnx", INT8, chosen(WAV2VEC2, *USUAL, "a kernel flipped")),
    "wenet": (
        "wenet",
        "onnx",
        CHUNKS,
        WENET | {"a decoder's matrix transposed": lambda: [misread("src_attn.linear_k.weight", np.transpose)]},
    ),
    "wenet int8": ("wenet", "onnx", CHUNKS | INT8, chosen(WENET, *USUAL, "time for frequency") | SMOOTHED),
    "sherpa-onnx": ("wenet", "sherpa-onnx", CHUNKS, WENET),
    "sherpa-onnx int8": ("wenet", "sherpa-onnx", CHUNKS | INT8, chosen(WENET, "queries for keys")),
    "bpu": ("wenet", "bpu", CHUNKS, BPU),
}


def main(folder, export, audio):
    source, target, options, faults = EXPORTS[export]
    found = {}
    for name, patches in faults.items():
        with ExitStack() as stack:
            for one in patches():
                stack.enter_context(one)
            output = Path(folder, f"{export}, {name}")
            result = portamento.convert(Path(folder, source), output, target, audio=audio, **options)
        found[name] = vars(result.levels) | {"written": output.exists(), "fault": str(result.first_divergence)}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
