"""A lossy graph of ours, with the rounding taken out, so that it can be held to the reference exactly.

Each stored weight is first checked to be the rounding of the reference's. One that isn't stays as it is stored,
and so shows up as a wrong layer.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from portamento.backends.onnx.runner import widened
from portamento.backends.onnx.builder import save_model
from portamento.tensors import Array, Checkpoint
from portamento.tensors.dtypes import FLOAT16, FLOAT32


def unrounded(stored: Checkpoint, wanted: Mapping[str, Array]) -> tuple[dict[str, Array], list[str]]:
    """The file's constants in float32, and the names of the weights that aren't the reference's."""
    constants, wrong = {name: tensor.read() for name, tensor in stored.items()}, []
    for name, values in constants.items():
        exact = None if name.startswith("constant_") else wanted.get(name)
        if name.endswith(".int8"):
            stem = name.removesuffix(".int8")
            exact = wanted.get(f"{stem.removesuffix('.smoothed')}.matrix")
            if exact is not None and exact.shape == values.shape:
                exact = exact / constants.get(f"{stem}.by", np.ones(1, FLOAT32))[:, None] / constants[f"{stem}.step"]
            right = exact is not None and exact.shape == values.shape and np.abs(exact - values).max() <= 0.501
        elif exact is None:
            constants[name] = values.astype(FLOAT32) if values.dtype == FLOAT16 else values
            continue
        else:
            with np.errstate(over="ignore"):
                right = exact.shape == values.shape and np.allclose(exact.astype(values.dtype), values, 2e-6, 1e-9)
        constants[name] = exact if right and exact is not None else values.astype(FLOAT32)
        wrong += [] if right else [name]
    return constants, wrong


def save_unrounded(stored: Checkpoint, constants: dict[str, Array], path: Path) -> None:
    model, nodes = onnx.load(stored.path, "protobuf", load_external_data=False), []
    for node in model.graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            nodes.append(helper.make_node("Identity", node.input, node.output[:1], node.name))
            constants[node.output[1]], constants[node.output[2]] = np.array(1, FLOAT32), np.array(0, np.uint8)
        elif node.op_type == "QuantizeLinear":  # of (frames, channels), with a step for each frame
            column, axis = f"{node.input[1]}.column", f"{node.input[1]}.axis"
            constants[axis] = np.array([1], np.int64)
            nodes.append(helper.make_node("Unsqueeze", [node.input[1], axis], [column], f"{node.name}.column"))
            nodes.append(helper.make_node("Div", [node.input[0], column], node.output, node.name))
        elif node.op_type == "MatMulInteger":
            nodes.append(helper.make_node("MatMul", node.input[:2], node.output, node.name))
        else:
            nodes.append(widened(node))
    for field in ("node", "initializer", "value_info"):
        model.graph.ClearField(field)
    model.graph.node.extend(nodes)
    save_model(model, constants, path)
