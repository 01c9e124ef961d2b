"""ONNX's random operators, worked out from the noise that every framework's run shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import helper

from portamento.model.randomness import Draws, is_stilled
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32

RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
_LEAST_SPREAD = 1e-20  # C++ leaves a normal distribution of no spread undefined


def fix_noise(model: ir.Model) -> None:
    """For a trial copy that onnxruntime runs whole: each new session draws the same, or none while noise is stilled."""
    nodes = (node for node in ir.traversal.RecursiveGraphIterator(model.graph) if node.op_type in RANDOM)
    for seed, node in enumerate(nodes, 1):
        settings = {"seed": float(seed)}
        if is_stilled() and "Normal" in node.op_type:
            settings["scale"] = _LEAST_SPREAD
        elif is_stilled() and "Uniform" in node.op_type:
            low, high = node.attributes.get_float("low", 0.0), node.attributes.get_float("high", 1.0)
            settings["low"] = settings["high"] = (low + high) / 2
        for name, value in settings.items():
            node.attributes[name] = ir.AttrFloat32(name, value)


def _dropout(x: Array, ratio: Array | None, training: bool, draws: Draws) -> list[Array]:
    share = 0.5 if ratio is None else float(ratio.item())
    if not training or not share:
        return [x, np.ones(x.shape, bool)]
    kept = draws.draw("uniform", x.shape) < FLOAT32.type(1 - share)
    return [np.asarray(x * kept / (1 - share), x.dtype), np.asarray(kept)]


def _classes(scores: Array, count: int, draws: Draws) -> Array:
    """(batch, count), from unnormalised log-probabilities of (batch, classes)."""
    running = np.exp(scores.astype(float) - scores.max(-1, keepdims=True)).cumsum(-1)
    points = draws.draw("uniform", (len(scores), count)) * running[:, -1:]
    return np.asarray((running[:, None] <= points[..., None]).sum(-1))


def drawn(node: Any, inputs: Sequence[Any], draws: Draws, evaluate: bool) -> list[Array]:
    """A random node's outputs. `evaluate` turns dropout off."""
    if node.op_type == "Dropout":
        return _dropout(inputs[0], inputs[1], bool(inputs[2]) and not evaluate, draws)
    given = {one.name: helper.get_attribute_value(one) for one in node.attribute}
    shape = inputs[0].shape if inputs else tuple(given["shape"])
    dtype = inputs[0].dtype if inputs else FLOAT32
    if node.op_type == "Multinomial":
        values, dtype = _classes(inputs[0], given.get("sample_size", 1), draws), np.dtype(np.int32)
    elif node.op_type == "Bernoulli":
        values = draws.draw("uniform", shape) < inputs[0]
    elif "Normal" in node.op_type:
        values = draws.draw("normal", shape) * given.get("scale", 1.0) + given.get("mean", 0.0)
    else:
        low, high = given.get("low", 0.0), given.get("high", 1.0)
        values = draws.draw("uniform", shape) * (high - low) + low
    return [np.asarray(values, helper.tensor_dtype_to_np_dtype(given["dtype"]) if "dtype" in given else dtype)]
