"""Find the family's layers in a Core ML program, by what is connected to what: a tracer keeps few names."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from portamento.families.wav2vec2.config import POSITIONS
from portamento.formats.coreml.flow import MOVES, Flow
from portamento.formats.coreml.program import ROUTE, CoreMLCheckpoint, MilOperation
from portamento.model import Arrays
from portamento.tensors import Checkpoint, Shape
from portamento.tensors.dtypes import is_float

EMBEDDING = "encoder.layers.0.attention.rel_attn_embed.weight"

_ACTIVATIONS = {("gelu", "EXACT"): "gelu", ("gelu", "TANH_APPROXIMATION"): "gelu_tanh"}
_ACTIVATIONS |= {(kind, "EXACT"): kind for kind in ("relu", "silu")}
_FUSED = "scaled_dot_product_attention"
_STATISTICS = ("reduce_mean", "instance_norm", "layer_norm")


@dataclass
class Survey:
    audio: str
    """The input that takes the samples."""
    holders: dict[str, tuple[str, Shape]] = field(default_factory=dict)
    """Canonical tensors: the constant that holds each, and its shape. Several may share one."""
    packed: dict[str, int] = field(default_factory=dict)
    """Those that are a third of their constant, and which third."""
    neutral: dict[str, tuple[Shape, float]] = field(default_factory=dict)
    """Those that are all ones or all zeros, and were optimised away."""
    folded: str = ""
    """The constant that holds WavLM's position bias, worked out for the program's one length."""
    taps: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    """By the names of Config's fields."""
    intended: Arrays = field(default_factory=dict)
    normalises: float | None = None
    end: str = ""
    """The variable that holds the head's scores, or the last hidden states."""
    log_probabilities: bool = False


class _Surveyor:
    """Raises LookupError or ValueError where the program is something else."""

    def __init__(self, checkpoint: CoreMLCheckpoint, audio: str) -> None:
        self._flow, self._program, self.found = Flow(checkpoint, audio), checkpoint.program, Survey(audio)
        *convs, positions = self._all("conv")
        projection, *linears = self._all("linear")
        if (
            not convs
            or self._shape(convs[0])[1:-1] != (1,)
            or projection not in self._flow.between(convs[-1], positions)
        ):
            raise ValueError("no extractor")
        # If any of them has a bias, one that has none has zeros.
        self._conv_bias = any("bias" in conv.arguments for conv in convs)
        self._front(convs[0])
        self._extractor(convs, projection)
        self._width = self._shape(projection)[0]
        self._weighted("feature_projection.projection", projection)
        self._weighted(POSITIONS, positions, tapped=False)
        self._activation("conv_activation", self._flow.between(positions, linears[0]), "encoder.pos_conv_embed")
        self._encoder(positions, linears)

    def _all(self, *kinds: str, among: list[MilOperation] | None = None) -> list[MilOperation]:
        return [one for one in (self._flow.steps if among is None else among) if one.kind in kinds]

    def _shape(self, operation: MilOperation) -> Shape:
        return self._flow.constants[str(operation.arguments["weight"])].shape

    def _hold(self, name: str, constant: object, shape: Shape, neutral: float = 0.0) -> None:
        if constant is None:
            self.found.neutral[name] = shape, neutral
        elif self._flow.constants[str(constant)].size == math.prod(shape) * (3 if name in self.found.packed else 1):
            self.found.holders[name] = str(constant), shape
        else:
            raise ValueError(f"{constant} can't be {name}")

    def _weighted(self, path: str, operation: MilOperation, tapped: bool = True, third: int | None = None) -> None:
        outputs, *rest = self._shape(operation)
        if third is not None:
            outputs, tapped = outputs // 3, False
            self.found.packed |= dict.fromkeys((f"{path}.weight", f"{path}.bias"), third)
        self._hold(f"{path}.weight", operation.arguments["weight"], (outputs, *rest))
        if self._conv_bias or not path.startswith("feature_extractor"):
            self._hold(f"{path}.bias", operation.arguments.get("bias"), (outputs,))
        if tapped:
            self.found.taps[path] = operation.name

    def _norm(self, path: str, operation: MilOperation, width: int) -> None:
        self._hold(f"{path}.weight", operation.arguments.get("gamma"), (width,), 1.0)
        self._hold(f"{path}.bias", operation.arguments.get("beta"), (width,))
        self.found.taps[path] = operation.name

    def _activation(self, key: str, among: list[MilOperation], tap: str = "") -> MilOperation | None:
        found = next(iter(self._all("gelu", "relu", "silu", among=among)), None)
        if found and (name := _ACTIVATIONS.get((found.kind, self._flow.setting(found, "mode", "EXACT")))):
            self.found.values.setdefault(key, name)
        if found and tap:
            self.found.taps[tap] = found.name
        return found

    def _front(self, first: MilOperation) -> None:
        flow, steps = self._flow, self._flow.between(None, first)
        if self._all(*_STATISTICS, among=steps):
            epsilons = [flow.setting(one, "epsilon", 1e-5) for one in self._all(*_STATISTICS[1:], among=steps)]
            epsilons += [flow.setting(one, key) for one in self._all("add", among=steps) for key in "xy"]
            self.found.normalises = next(filter(None, epsilons), 0.0)

    def _extractor(self, convs: list[MilOperation], projection: MilOperation) -> None:
        flow = self._flow
        self.found.values["strides"] = tuple(flow.setting(conv, "strides", 1) for conv in convs)
        each = bool(self._all("layer_norm", among=flow.between(convs[0], convs[1])))
        for index, (conv, following) in enumerate(zip(convs, [*convs[1:], projection], strict=True)):
            path, steps = f"feature_extractor.conv_layers.{index}", flow.between(conv, following)
            norms, width = self._all("layer_norm", among=steps), self._shape(conv)[0]
            self._weighted(f"{path}.conv", conv)
            activation = self._activation("conv_activation", steps, path)
            if each:
                self._norm(f"{path}.layer_norm", norms.pop(0), width)
            elif index == 0:
                self._group_norm(f"{path}.layer_norm", flow.between(conv, activation or following), width)
        if norms:
            self._norm("feature_projection.layer_norm", norms[0], width)

    def _group_norm(self, path: str, steps: list[MilOperation], width: int) -> None:
        """coremltools writes it out in arithmetic, and then fuses some of that back."""
        if not self._all(*_STATISTICS, among=steps):
            raise ValueError("no norm")
        held: dict[str, object] = {}
        for step in steps:
            operand = self._flow.operand(step) if step.kind in ("mul", "add") else None
            if operand and self._flow.constants[operand].size == width:
                held["gamma" if step.kind == "mul" else "beta"] = operand
            held |= {key: step.arguments[key] for key in ("gamma", "beta") if key in step.arguments}
        self._hold(f"{path}.weight", held.get("gamma"), (width,), 1.0)
        self._hold(f"{path}.bias", held.get("beta"), (width,))

    def _encoder(self, positions: MilOperation, linears: list[MilOperation]) -> None:
        flow, found = self._flow, self.found
        cores = self._all("softmax", _FUSED, among=flow.between(positions, linears[-1]))
        inner = {one for n, core in enumerate(cores) for one in self._attention(f"encoder.layers.{n}.attention", core)}
        rest, norms = (
            [one for one in linears if one not in inner],
            self._all("layer_norm", among=flow.between(positions, None)),
        )
        if not cores or len(rest) - 3 * len(cores) not in (0, 1) or len(norms) != 2 * len(cores) + 1:
            raise ValueError("no encoder")
        # Both orders have their norms in the same places. What tells them apart is where the residual starts.
        residual = next(one for one in flow.after(rest[0]) if one.kind == "add")
        starts = [one for name in flow.signals(residual) for one in flow.before(name, ("layer_norm", "add", "linear"))]
        first = found.values["norm_first"] = norms[0] not in starts
        found.values["layer_norm_eps"], found.end = flow.setting(norms[0], "epsilon", 1e-5), norms[-1].name
        self._norm("encoder.layer_norm", norms.pop(-1 if first else 0), self._width)
        for n in range(len(cores)):
            path, (out, up, down) = f"encoder.layers.{n}", rest[3 * n : 3 * n + 3]
            self._weighted(f"{path}.attention.out_proj", out)
            self._weighted(f"{path}.feed_forward.intermediate_dense", up)
            self._weighted(f"{path}.feed_forward.output_dense", down)
            self._norm(f"{path}.layer_norm", norms[2 * n], self._width)
            self._norm(f"{path}.final_layer_norm", norms[2 * n + 1], self._width)
            self._activation("activation", flow.between(up, down))
            last = next(flow.after(down)) if first else norms[2 * n + 1]
            found.taps |= {f"{path}.attention": out.name, f"{path}.feed_forward": down.name, path: last.name}
        if len(rest) > 3 * len(cores):
            self._weighted("head", rest[-1])
            found.end = rest[-1].name
            tail = {one.kind for one in flow.between(rest[-1], None)}
            found.log_probabilities = not tail.isdisjoint(("log", "reduce_log_sum_exp"))

    def _attention(self, path: str, core: MilOperation) -> list[MilOperation]:
        """Returns the linear layers that it has placed."""
        flow = self._flow
        if core.kind == _FUSED:
            operands = [core.arguments[key] for key in ("query", "key", "value")]
            near = flow.before(core.arguments.get("attn_mask"), ("linear",))
        else:
            near = flow.before(core.arguments["x"], ("linear", "matmul"))
            (scores,), mixed = self._all("matmul", among=near), next(flow.after(core, (*MOVES, "mul", "select")))
            operands = [scores.arguments["x"], scores.arguments["y"], mixed.arguments["y"]]
        projections = [one for operand in operands for one in flow.before(operand, ("linear",))]
        for third, (letter, projection) in enumerate(zip("qkv", projections, strict=True)):
            self._weighted(f"{path}.{letter}_proj", projection, third=third if len(set(projections)) == 1 else None)
        gates = self._all("linear", among=near)
        each = self._shape(gates[0])[1] if gates else flow.maker[str(operands[0])].outputs[0].shape[-1]
        if each:
            self.found.values["heads"] = self._width // each
        if gates:
            self._gate(path, gates[0], core)
        return projections + gates

    def _gate(self, path: str, gate: MilOperation, core: MilOperation) -> None:
        flow, heads = self._flow, self.found.values["heads"]
        self._weighted(f"{path}.gru_rel_pos_linear", gate, tapped=False)
        operands = filter(None, map(flow.operand, self._all("mul", among=flow.between(gate, core))))
        shaped = {name: flow.constants[name] for name in operands if flow.constants[name].shape}
        gain = next((name for name, tensor in shaped.items() if tensor.size == heads), None)
        self._hold(f"{path}.gru_rel_pos_const", gain, (1, heads, 1, 1), 1.0)
        if EMBEDDING in self.found.holders or self.found.folded:
            return
        for lookup in (one for one in self._program.operations if one.kind == "gather"):
            table = flow.constant(lookup, "x")
            if table and is_float(table.dtype) and table.shape[1:] == (heads,):
                self._hold(EMBEDDING, lookup.arguments["x"], table.shape)
                return self._reach(lookup, table.shape[0] // 4)
        self.found.folded = next(name for name, tensor in shaped.items() if tensor.size > heads)

    def _reach(self, lookup: MilOperation, exact: int) -> None:
        """WavLM's max_distance: from the length of a table of buckets, or from the arithmetic that finds them."""
        flow, operations = self._flow, self._program.operations
        if table := flow.constant(lookup, "indices"):
            self.found.values |= {"max_distance": table.size // 2} if len(table.shape) == 1 else {}
            return
        logs = {one.name for one in operations[: operations.index(lookup)] if one.kind == "log"}
        for step in (one for one in operations if one.kind in ("mul", "real_div") and logs.intersection(one.reads())):
            name, power = str(flow.operand(step)), -1 if step.kind == "mul" else 1
            stored = flow.constants[name].read()
            reach = exact * math.exp(float(stored.item()) ** power)
            rounder = (round(reach, digits) for digits in (-2, -1, 0))
            reach = next(
                (r for r in rounder if r > exact and stored == stored.dtype.type(math.log(r / exact) ** power)), reach
            )
            self.found.values["max_distance"] = round(reach)
            self.found.intended[name] = np.array(math.log(round(reach) / exact) ** power)


def survey(checkpoint: Checkpoint) -> Survey | None:
    if not isinstance(checkpoint, CoreMLCheckpoint) or ROUTE in checkpoint.program.metadata:
        return None
    floats = [name for name, given in checkpoint.program.inputs.items() if given.variable.dtype.startswith("fp")]
    for name in floats:
        try:
            found = _Surveyor(checkpoint, name).found
        except (LookupError, ValueError, StopIteration, ArithmeticError):
            continue
        if all(constant in checkpoint for constant, _ in found.holders.values()):
            return found
    return None
