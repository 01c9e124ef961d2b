"""Where an ONNX export keeps each of a wav2vec2 model's weights, and what its consumers expect of it.

This says again what the builder says, on purpose, and from the other end: it starts from the graph's nodes.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from portamento.backends.onnx.audit import Audit, computed, filled
from portamento.backends.onnx.interface import (
    ANY,
    Interface,
    another_interface,
    differences,
    floats,
    integers,
    interface_faults,
)
from portamento.backends.onnx.patterns import attention_in, check_windows
from portamento.backends.onnx.wiring import Miswired
from portamento.families.wav2vec2.config import MASK_EMBEDDING, POSITIONS, Config
from portamento.model import Account
from portamento.tensors import Array

FILE = "model.onnx"


def account(audit: Audit, config: Config, record: Mapping[str, Any]) -> Account:
    left_out = [MASK_EMBEDDING]
    for index in range(len(config.kernels)):
        block = f"feature_extractor.conv_layers.{index}"
        if index == 0 and config.extractor_norm == "group":
            _conv_with_group_norm(audit, block)
            left_out.append(f"{block}.conv.bias")  # the norm takes each channel's mean away, and the bias with it
            continue
        _conv(audit, f"{block}.conv")
        if config.extractor_norm == "layer":
            audit.layer_norm(f"{block}.layer_norm")
    if config.projection_norm:
        audit.layer_norm("feature_projection.layer_norm")
    audit.linear("feature_projection.projection")
    _conv(audit, POSITIONS, "encoder.pos_conv_embed")
    audit.layer_norm("encoder.layer_norm")
    if config.architecture == "wavlm":
        _relative_bias(audit, config)
    for index in range(config.layers):
        block = f"encoder.layers.{index}"
        _attention(audit, config, f"{block}.attention")
        audit.layer_norm(f"{block}.layer_norm")
        audit.linear(f"{block}.feed_forward.intermediate_dense")
        audit.linear(f"{block}.feed_forward.output_dense")
        audit.layer_norm(f"{block}.final_layer_norm")
    if config.head:
        audit.linear("head")
    audit.in_order(_running_order(config))
    audit.close()
    faults = audit.faults + interface_faults(FILE, audit.wiring, _interface(config, record["options"]))
    timing = {"least_samples": config.least_samples, "hop_samples": config.hop_samples}
    faults += another_interface(FILE, differences("Its record", record, timing))
    return Account(audit.expected, left_out + audit.left_out, faults)


def _running_order(config: Config) -> list[str]:
    dense = ["feed_forward.intermediate_dense", "feed_forward.output_dense"]
    if config.norm_first:
        parts = ["layer_norm", "attention", "final_layer_norm", *dense]
    else:
        parts = ["attention", "layer_norm", *dense, "final_layer_norm"]
    stack = [f"encoder.layers.{index}.{part}" for index in range(config.layers) for part in parts]
    stack.insert(len(stack) if config.norm_first else 0, "encoder.layer_norm")
    convs = [f"feature_extractor.conv_layers.{index}" for index in range(len(config.kernels))]
    norm = ["feature_projection.layer_norm"] if config.projection_norm else []
    return [*convs, *norm, "feature_projection.projection", "encoder.pos_conv_embed", *stack]


def _interface(config: Config, options: Mapping[str, Any]) -> Interface:
    inputs = {"audio": floats(ANY, ANY)}
    outputs = {"logits": floats(ANY, ANY, config.labels)} if config.head else {"hidden": floats(ANY, ANY, config.width)}
    if options.get("lengths"):
        inputs["lengths"] = integers(ANY)
        outputs["frame_lengths"] = integers(ANY)
    return Interface(20, inputs, outputs)


def _conv(audit: Audit, path: str, layer: str | None = None) -> None:
    """A Conv node, or a product of windows. The source's weight is (outputs, inputs, taps)."""
    wiring, layer = audit.wiring, layer or path
    with audit.layer(path):
        weight = audit.source(f"{path}.weight")
        if not wiring.within(layer, "Conv"):
            by_tap = weight.arranged(lambda values: values.swapaxes(1, 2))
            check_windows(wiring, audit.product(wiring.result(layer), by_tap, audit.bias(path)).rows)
            return
        node = wiring.only(layer, "Conv")
        kernel = wiring.constant(node, 1)
        if len(kernel.shape) == 4:  # a 2-D conv, one row high
            weight = weight.arranged(lambda values: values[:, :, None])
        audit.hold(kernel, weight)
        audit.hold_bias(wiring.constant(node, 2) if len(node.inputs) > 2 else None, audit.bias(path))


def _conv_with_group_norm(audit: Audit, block: str) -> None:
    """The first conv's matrix is divided by each channel's deviation, and scaled by the norm, before it is used."""
    wiring, norm = audit.wiring, f"{block}.layer_norm"
    with audit.layer(norm):
        matrix = wiring.term(norm, "MatMul")
        audit.hold(matrix, audit.source(f"{block}.conv.weight").arranged(lambda values: values.squeeze(1).T))
        for node in wiring.within(block, "Gather"):
            if not wiring.made_by(node.inputs[0], "Shape"):
                check_windows(wiring, node.outputs[0])
        gains = [operand for operand in wiring.terms(norm, "Mul") if operand.name != matrix.name]
        if len(gains) != 1:
            raise Miswired(f"it needs one gain, and has {len(gains)}")
        audit.hold(gains[0], audit.source(f"{norm}.weight"))
        last_row = wiring.maker(wiring.only(norm, "Concat").inputs[-1], "Add")
        audit.hold(wiring.constant(last_row, 0), audit.source(f"{norm}.bias"))


def _attention(audit: Audit, config: Config, path: str) -> None:
    with audit.layer(path):
        found = attention_in(audit.wiring, path)
        query, key = found.scores[0]
        audit.linears({f"{path}.q_proj": query.layer, f"{path}.k_proj": key.layer, f"{path}.v_proj": found.value.layer})
        if len(query.factors) != 1:
            raise Miswired("its queries are not scaled once")
        audit.hold(query.factors[0], filled((), 1 / math.sqrt(config.width / config.heads)))
        if config.architecture == "wavlm":
            _gates(audit, path)
    audit.linear(f"{path}.out_proj")


def _in_two_sums(rows: Array) -> Array:
    return np.stack([rows[first] + rows[first + 1] + rows[first + 2] + rows[first + 3] for first in (0, 4)])


def _gates(audit: Audit, path: str) -> None:
    """WavLM adds up its eight gate outputs in two fours. The second sum meets each head's constant."""
    wiring, linear = audit.wiring, f"{path}.gru_rel_pos_linear"
    sigmoid = wiring.only(path, "Sigmoid")
    weight, bias = (computed(_in_two_sums, audit.source(f"{linear}.{part}")) for part in ("weight", "bias"))
    audit.product(sigmoid.inputs[0], weight, bias)
    halves = [node.outputs for node in wiring.readers(sigmoid.outputs[0]) if node.operator == "Split"]
    scaling = [node for node in wiring.within(path, "Mul") if halves and node.inputs[0] == halves[0][-1]]
    if len(scaling) != 1:
        raise Miswired("its second gate is not scaled by each head's constant")
    audit.hold(wiring.constant(scaling[0], 1), audit.source(f"{path}.gru_rel_pos_const"))


def _bucket(config: Config, offset: int) -> int:
    """For a key this many frames after its query. Near ones have a bucket each, and far ones share by logarithm."""
    each_way, distance = config.buckets // 2, abs(offset)
    near = each_way // 2
    if distance >= near:
        # WavLM works in float32, which decides the distances on a bucket's edge.
        logarithm = np.float32(math.log(np.float32(distance / near)))
        share = logarithm / np.float32(math.log(config.max_distance / near))
        distance = min(near + int(share * np.float32(each_way - near)), each_way - 1)
    return distance + each_way if offset > 0 else distance


def _relative_bias(audit: Audit, config: Config) -> None:
    """A table of (heads, offsets), looked up by key position less query position."""
    wiring, path = audit.wiring, "encoder.layers.0.attention.rel_attn_embed"
    with audit.layer(path):
        lookups = [node for node in wiring.within("encoder", "Gather") if wiring.operand(node.inputs[0])]
        if [node.attributes.get("axis") for node in lookups] != [1]:
            raise Miswired("it has no table of offsets")
        buckets = [_bucket(config, offset) for offset in range(-config.max_distance, config.max_distance + 1)]
        table = audit.source(f"{path}.weight").arranged(lambda values: values.T[:, buckets])
        audit.hold(wiring.constant(lookups[0], 0), table)
