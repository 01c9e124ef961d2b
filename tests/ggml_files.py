"""ggml files as other programs make them. Nothing here comes from Portamento."""

import ctypes
import json
import re
import struct
from functools import cache

import gguf
import numpy as np
from safetensors.numpy import load_file

FILE_TYPES = {"Q4_0": 2, "Q4_1": 3, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9} | {f"Q{bits}_K": 8 + bits for bits in range(2, 7)}
_RENAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def openai_name(name):
    for old, new in _RENAMES.items():
        name = re.sub(old, new, name)
    return name


@cache
def _ggml():
    import _pywhispercpp

    return ctypes.CDLL(_pywhispercpp.__file__)


def quantised(values, kind):
    """By ggml's own code, as (rows, bytes of a row)."""
    code = gguf.GGMLQuantizationType[kind]
    values = np.ascontiguousarray(values, np.float32)
    packed = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, code), np.uint8)
    start, rows, columns = map(ctypes.c_int64, (0, *values.shape))
    _ggml().ggml_quantize_chunk(int(code), values.ctypes, packed.ctypes, start, rows, columns, None)
    return packed


def record(name, values, kind=None):
    """One tensor, with its heading."""
    code = gguf.GGMLQuantizationType[kind or {4: "F32", 2: "F16"}[values.itemsize]]
    data = quantised(values, kind) if kind else values
    heading = struct.pack(f"<{3 + values.ndim}i", values.ndim, len(name), code, *values.shape[::-1])
    return heading + name.encode() + data.tobytes()


def opening(header, filters, tokens):
    """All that comes before the tensors."""
    spelled = b"".join(struct.pack("<i", len(token)) + token for token in tokens)
    sizes = struct.pack("<14i", 0x67676D6C, *header, *filters.shape)
    return sizes + filters.astype("<f4").tobytes() + struct.pack("<i", len(tokens)) + spelled


def records_of(folder, kind=None, float32=False, exact_vectors=False):
    """As convert-h5-to-ggml.py, and with a `kind` then whisper-quantize, write a transformers folder's tensors."""
    records = {}
    for name, exact in load_file(folder / "model.safetensors").items():
        if name == "proj_out.weight":
            continue
        name = openai_name(name)
        values = exact.astype(np.float16)
        is_vector = values.ndim == 1 or "positional" in name
        if is_vector or float32:
            values = (exact if exact_vectors else values).astype(np.float32)
        if re.search(r"conv\d\.bias", name):
            values = values[:, None]
        records[name] = record(name, values, kind if values.ndim == 2 and not is_vector else None)
    return records


def converted(folder, path, kind=None, float32=False, filter_gain=1):
    """What whisper.cpp's tools make of the folder, but for the order of the tensors."""
    from transformers.audio_utils import mel_filter_bank

    config = json.loads((folder / "config.json").read_text())
    width, mels = config["d_model"], config["num_mel_bins"]
    header = [config["vocab_size"], config["max_source_positions"], width]
    header += [config["encoder_attention_heads"], config["encoder_layers"]]
    header += [config.get("max_length") or config["max_target_positions"], width]
    header += [config["decoder_attention_heads"], config["decoder_layers"], mels]
    header.append(2000 + FILE_TYPES[kind] if kind else int(not float32))
    filters = mel_filter_bank(201, mels, 0, 8000, 16000, norm="slaney", mel_scale="slaney").T * filter_gain
    byte_of = {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}
    vocabulary = json.loads((folder / "vocab.json").read_text())
    tokens = [bytes(map(byte_of.get, token)) for token in sorted(vocabulary, key=vocabulary.get)]
    path.write_bytes(opening(header, filters, tokens) + b"".join(records_of(folder, kind, float32).values()))
    return path
