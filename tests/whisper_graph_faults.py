"""Mistakes that the builder of Whisper's graphs could make, and a script that converts with each. It has no torch."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import portamento
from portamento.backends.onnx.builder import Value
from portamento.families.whisper.onnx_export import network, optimum, sherpa
from portamento.families.whisper.onnx_export.network import Network
from portamento.families.whisper.onnx_export.weights import FloatWeights
from portamento.tensors import ops


def wrapped(owner, name, wrapper):
    """`wrapper` gets the original, and then its arguments."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments, **named: wrapper(original, *arguments, **named))


def transposed(layer):
    def rows(original, self, path):
        return ops.transpose(original(self, path), (1, 0)) if path == layer else original(self, path)

    return wrapped(FloatWeights, "_rows", rows)


def scaled(layer):
    def queries(original, self, path, x, heads):
        return original(self, path, x, heads) * 1.25 if path == layer else original(self, path, x, heads)

    return wrapped(Network, "_queries", queries)


def keys_for_values():
    return wrapped(Network, "audio_keys_and_values", lambda original, *arguments: original(*arguments)[::-1])


def cache_dropped():
    def remember(original, self, number, keys, values):
        kept = original(self, number, keys, values)
        self.present[number, "decoder"] = [self._network.by_head(new, self._heads) for new in (keys, values)]
        return kept

    return wrapped(optimum._Caches, "remember", remember)


def late_positions():
    """Right for a whole text, where no token came before."""

    def gather(original, self, kind, *others, **attributes):
        if kind == "Gather" and self.name == "decoder.embed_positions.weight":
            others = [others[0] + self.graph.op("Min", others[0].apply("Gather", 0), 1)]
        return original(self, kind, *others, **attributes)

    return wrapped(Value, "apply", gather)


def last_positions():
    """Right for a whole window."""

    def gather(original, self, kind, *others, **attributes):
        if kind == "Gather" and self.name == "encoder.embed_positions.weight":
            others = [others[0] - others[0].length(0)]
        return original(self, kind, *others, **attributes)

    return wrapped(Value, "apply", gather)


def one_token_only():
    """As torch's newer exporter leaves it, with the example's length in a Reshape."""

    def out(original, self, path, gathered):
        return original(self, path, gathered.reshape(1, 0, 1, 32) if path.startswith("decoder") else gathered)

    return wrapped(Network, "_out", out)


# For each: the target, its precision, the mistake, and the layer and the words that must name it.
FAULTS = {
    "none": ("onnx", None, lambda: patch.dict({}), None, ""),
    "transposed": (
        "onnx",
        "int8",
        lambda: transposed("decoder.layers.1.encoder_attn.v_proj"),
        "decoder.layers.1.encoder_attn.v_proj",
        "differs by",
    ),
    "scale": ("onnx", None, lambda: scaled("encoder.layers.1.self_attn"), "encoder.layers.1.self_attn", "scales its"),
    "epsilon": (
        "onnx",
        None,
        lambda: patch.object(network, "_NORM_EPS", 1e-6),
        "encoder.layers.0.self_attn_layer_norm",
        "epsilon",
    ),
    "keys for values": ("onnx", None, keys_for_values, "present.0.encoder.key", "v_proj does"),
    "cache dropped": ("onnx", None, cache_dropped, "present.0.decoder.key", "past_key_values.0.decoder.key doesn't"),
    "offset by one": ("sherpa-onnx", None, late_positions, "decoding", "cached decoding"),
    "layers reversed": (
        "sherpa-onnx",
        None,
        lambda: wrapped(sherpa, "_stacked", lambda original, parts: original(parts[::-1])),
        "n_layer_cross_k",
        "order",
    ),
    "short features": ("sherpa-onnx", "int8", last_positions, "encoder.embed_positions", "wrong on short features"),
}


def main(source, folder):
    found = {}
    for name, (target, quantize, mistake, *_) in FAULTS.items():
        output = Path(folder, name)
        with mistake():
            result = portamento.convert(source, output, target, quantize=quantize)
        fault = result.first_divergence
        found[name] = vars(result.levels) | {
            "written": output.exists(),
            "layer": fault and fault.layer,
            "fault": str(fault),
        }
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
