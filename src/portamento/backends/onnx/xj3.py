"""Hold any ONNX file to the XJ3's documented limits. Horizon's compiler is not run."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import yaml
from onnx import helper

from portamento.backends.findings import Linted, LintFinding
from portamento.backends.onnx.ranges import swamped
from portamento.backends.onnx.scopes import carrying
from portamento.tensors import Checkpoint, Shape

RULES = yaml.safe_load(Path(__file__).with_name("xj3.yaml").read_text("utf-8"))


@dataclass(frozen=True)
class _Node:
    inputs: list[Shape]
    output: Shape
    attributes: dict[str, Any]
    has_constant: bool

    @property
    def kernel(self) -> Shape:
        return tuple(self.attributes.get("kernel_shape") or self.inputs[1][2:])


def _over(what: str, found: int, most: int) -> str:
    return f"{what} {found:,}, over {most:,}" if found > most else ""


def _broadcast(node: _Node, _: bool) -> str:
    plain = (node.output, (*node.output[:2], 1, 1), (1, 1, 1, 1))
    return next((f"an input of shape {s} is spread over {node.output}" for s in node.inputs if s not in plain), "")


_CHECKS: dict[str, Callable[[_Node, Any], str]] = {
    "kernel": lambda node, most: _over("a kernel of", max(node.kernel), most),
    "channels_a_group": lambda node, most: _over(
        "channels in a group:", max(node.inputs[1][1], node.inputs[1][0] // node.attributes.get("group", 1)), most
    ),
    "kernel_elements": lambda node, most: _over("kernel elements:", math.prod(node.inputs[1][1:]), most),
    "dilation_power_of_two": lambda node, _: (
        "a dilation that is no power of two" if any(d & (d - 1) for d in node.attributes.get("dilations", ())) else ""
    ),
    "channels": lambda node, most: _over("channels:", max(s[1] for s in (node.inputs[0], node.output)), most),
    "elements": lambda node, most: _over("elements:", math.prod(node.output[1:]), most),
    "area": lambda node, most: _over("height times width:", math.prod(node.inputs[0][2:]), most),
    "even_parts": lambda node, _: "uneven parts" if len(set(node.attributes.get("split", ()))) > 1 else "",
    "axes": lambda node, axes: (
        f"axes other than {axes}" if sorted(a % 4 for a in node.attributes.get("axes", ())) != axes else ""
    ),
    "broadcast": _broadcast,
    "no_constant_input": lambda node, _: "a constant input" if node.has_constant else "",
    "shared_second_input": lambda node, _: (
        "its second input differs by batch or head" if math.prod(node.inputs[1][:-2]) > 1 else ""
    ),
    "any_rank": lambda node, _: "",
}
_SIZES = (
    "kernel",
    "channels_a_group",
    "kernel_elements",
    "channels",
    "elements",
    "area",
    "dilation_power_of_two",
    "even_parts",
)


def _arithmetic(operator: str, node: _Node) -> int:
    if operator in ("Conv", "ConvTranspose"):
        return math.prod(node.output if operator == "Conv" else node.inputs[0]) * math.prod(node.inputs[1][1:])
    if operator in ("MatMul", "Gemm"):
        return math.prod(node.output) * node.inputs[0][0 if node.attributes.get("transA") else -1]
    moves = ("Reshape", "Transpose", "Slice", "Concat", "Split", "Squeeze", "Unsqueeze", "Identity", "Gather", "Pad")
    return 0 if operator in moves else math.prod(node.output)


def _whole_graph(model: Any, shapes: dict[str, Shape], inputs: list[Any]) -> Iterator[LintFinding]:
    for opset in model.opset_import:
        if opset.domain not in ("", "ai.onnx") or opset.version not in RULES["opsets"]:
            yield LintFinding(
                "the graph",
                "",
                "refused",
                f"opset {opset.domain} {opset.version}, not one of {RULES['opsets']}".replace("  ", " "),
            )
    if model.ir_version > RULES["ir_version"]:
        yield LintFinding("the graph", "", "refused", _over("IR version", model.ir_version, RULES["ir_version"]))
    for value in inputs:
        shape = shapes.get(value.name)
        if shape is None or len(shape) != 4 or value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
            yield LintFinding(value.name, "input", "refused", "an input has to be float32, with four fixed axes")
        elif reason := _over("a batch of", shape[0], RULES["batch"]):
            yield LintFinding(value.name, "input", "limit", reason)


def _judge(operator: str, node: _Node | None) -> Iterator[tuple[Any, str]]:
    rules = RULES["operators"].get(operator)
    if rules is None:
        yield ("refused", "not available") if operator in RULES["unavailable"] else ("cpu", "it runs only on the CPU")
    elif node is None:
        yield "cpu", "its shapes are not fixed"
    elif len(node.inputs[0]) != 4 and len(node.output) != 4 and not rules.get("any_rank"):
        yield "cpu", f"it has {len(node.output)} axes, not 4"
    else:
        shaped = min(len(node.inputs[0]), len(node.output)) >= 2
        reasons = ((key, _CHECKS[key](node, limit)) for key, limit in rules.items() if shaped or key not in _SIZES)
        yield from (("limit" if key in _SIZES else "cpu", reason) for key, reason in reasons if reason)


def lint(checkpoint: Checkpoint) -> Linted:
    model = onnx.load(checkpoint.path, "protobuf", load_external_data=False)
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > 1024:  # only small ones can be shapes, and inference copies the model
            tensor.ClearField("raw_data")
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in shapes]
    for value in (*inputs, *graph.value_info, *graph.output):
        shape = value.type.tensor_type.shape
        if value.type.tensor_type.HasField("shape") and all(dim.dim_value > 0 for dim in shape.dim):
            shapes[value.name] = tuple(dim.dim_value for dim in shape.dim)
    findings, total, on_bpu = list(_whole_graph(model, shapes, inputs)), 0, 0
    live, carried = carrying(graph.node, {value.name for value in inputs})  # the rest is folded into constants
    for proto in (graph.node[index] for index in live):
        names, node = list(filter(None, proto.input)), None
        if all(name in shapes for name in (*names, proto.output[0])):
            attributes = {one.name: helper.get_attribute_value(one) for one in proto.attribute}
            node = _Node(
                [shapes[name] for name in names], shapes[proto.output[0]], attributes, not carried.issuperset(names)
            )
        found = [
            LintFinding(proto.name or proto.output[0], proto.op_type, *verdict)
            for verdict in _judge(proto.op_type, node)
        ]
        work = _arithmetic(proto.op_type, node) if node else 0
        findings, total, on_bpu = findings + found, total + work, on_bpu + work * (not found)
    findings += swamped(graph.node, carried, checkpoint, RULES["operators"])
    return Linted("xj3", findings, RULES["source"], on_bpu / total if total else None)
