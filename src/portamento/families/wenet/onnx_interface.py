"""What WeNet's runtime, sherpa-onnx and the BPU's compiler each expect of an export's files.

It is stated apart from the builders, which are held to it.
"""

from collections.abc import Mapping
from typing import Any

from portamento.backends.onnx.interface import ANY, Interface, flags, floats, integers
from portamento.backends.onnx.wiring import Declared
from portamento.families.wenet.config import Config

REVISION = 2
"""Of the graphs. The first, whose record has no number, had int8 at opset 18 and added -1e9 to the BPU's scores."""


def is_outdated(record: Mapping[str, Any]) -> bool:
    return "revision" not in record


def interfaces(config: Config, record: Mapping[str, Any]) -> dict[str, Interface]:
    """By file. The record gives only what the user chose: the target, the chunks and the precision."""
    size, left = record["streaming"]["fixed"] or (-1, -1)
    if record["target"] == "bpu":
        return _bpu(config, size, left)
    opset = 18 if record["lossy"] and is_outdated(record) else 17  # onnxruntime 1.13.1 stops at 17
    return (_sherpa if record["target"] == "sherpa-onnx" else _runtime)(config, size, left, opset)


def _stream_metadata(config: Config, size: int, left: int) -> dict[str, Any]:
    return {
        "chunk_size": size,
        "left_chunks": left,
        "right_context": config.right_context,
        "num_blocks": config.encoder.layers,
        "head": config.encoder.heads,
        "output_size": config.width,
        "cnn_module_kernel": max(config.kernel, 1),
    }


def _caches(config: Config) -> tuple[Declared, Declared]:
    layers, heads = config.encoder.layers, config.encoder.heads
    key_and_value = config.width // heads * 2
    return floats(layers, heads, ANY, key_and_value), floats(layers, 1, config.width, config.history or ANY)


def _runtime(config: Config, size: int, left: int, opset: int) -> dict[str, Interface]:
    both_ways = config.reverse_layers is not None
    metadata = _stream_metadata(config, size, left) | {
        "subsampling_rate": config.stride,
        "sos_symbol": config.sos,
        "eos_symbol": config.eos,
        "is_bidirectional_decoder": 1 if both_ways else 0,
    }
    att_cache, cnn_cache = _caches(config)
    hidden = floats(1, ANY, config.width)
    inputs = {
        "chunk": floats(1, ANY, config.mels),
        "offset": integers(),
        "required_cache_size": integers(),
        "att_cache": att_cache,
        "cnn_cache": cnn_cache,
    }
    if left > 0:
        inputs["att_mask"] = flags(1, 1, ANY)
    outputs = {"output": hidden, "r_att_cache": att_cache, "r_cnn_cache": cnn_cache}
    files = {
        "encoder.onnx": Interface(opset, inputs, outputs, metadata),
        "ctc.onnx": Interface(opset, {"hidden": hidden}, {"probs": floats(1, ANY, config.units)}, metadata),
    }
    if config.decoder:
        scores = floats(ANY, ANY, config.units)
        inputs = {"hyps": integers(ANY, ANY), "hyps_lens": integers(ANY), "encoder_out": hidden}
        outputs = {"score": scores, "r_score": scores if both_ways else floats()}
        files["decoder.onnx"] = Interface(17, inputs, outputs, metadata)
    return files


def _sherpa(config: Config, size: int, left: int, opset: int) -> dict[str, Interface]:
    metadata = _stream_metadata(config, size, left) | {
        "model_type": "wenet_ctc",
        "version": 1,
        "vocab_size": config.units,
        "subsampling_factor": config.stride,
    }
    inputs = {"x": floats(ANY, ANY, config.mels), "x_lens": integers(ANY)}
    outputs = {"log_probs": floats(ANY, ANY, config.units), "log_probs_lens": integers(ANY)}
    files = {"model.onnx": Interface(opset, inputs, outputs, metadata)}
    if size > 0:
        att_cache, cnn_cache = _caches(config)
        inputs = {
            "x": floats(1, ANY, config.mels),
            "offset": integers(1),
            "required_cache_size": integers(1),
            "attn_cache": att_cache,
            "conv_cache": cnn_cache,
            "attn_mask": flags(1, 1, ANY),
        }
        outputs = {"log_probs": floats(1, ANY, config.units), "next_att_cache": att_cache, "next_conv_cache": cnn_cache}
        files["model-streaming.onnx"] = Interface(opset, inputs, outputs, metadata)
    return files


def _for_the_mapper(inputs: dict[str, Declared], outputs: dict[str, Declared]) -> Interface:
    """The metadata has an item for each input, with semicolons between them."""
    items = {
        "input_name": list(inputs),
        "output_name": list(outputs),
        "input_shape": ["x".join(str(length) for length in value.shape) for value in inputs.values()],
        "input_type": ["featuremap" for _ in inputs],
        "norm_type": ["no_preprocess" for _ in inputs],
        "input_layout_train": ["NCHW" for _ in inputs],
        "input_layout_rt": ["NCHW" for _ in inputs],
    }
    return Interface(11, inputs, outputs, {key: ";".join(values) for key, values in items.items()})


def _bpu(config: Config, size: int, left: int) -> dict[str, Interface]:
    layers, heads, width = config.encoder.layers, config.encoder.heads, config.width
    keys = size * (left + 1)
    hidden = floats(1, width, 1, size)
    att_cache = floats(1, layers * heads, width // heads * 2, size * left)
    cnn_cache = floats(1, width, layers, config.history)
    inputs = {
        "chunk": floats(1, 1, config.stride * (size - 1) + 1 + config.right_context, config.mels),
        "att_cache": att_cache,
        "cnn_cache": cnn_cache,
        "att_mask": floats(1, heads, size, keys),
    }
    if config.relative or config.positions == "abs_pos":
        inputs["pos_emb"] = floats(1, width, 1, keys)
    return {
        "encoder.onnx": _for_the_mapper(inputs, {"output": hidden, "r_att_cache": att_cache, "r_cnn_cache": cnn_cache}),
        "ctc.onnx": _for_the_mapper({"hidden": hidden}, {"probs": floats(1, config.units, 1, size)}),
    }
