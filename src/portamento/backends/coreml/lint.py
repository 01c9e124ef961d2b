"""What keeps a program off the Neural Engine, or endangers it in float16. Apple's compiler is not run."""

from collections.abc import Iterator

import numpy as np

from portamento.backends.findings import Linted, LintFinding
from portamento.formats.coreml.flow import MOVES
from portamento.formats.coreml.program import MOST_CHOICES, CoreMLCheckpoint, Input, MilOperation
from portamento.tensors import Tensor
from portamento.tensors.dtypes import is_float

SOURCE = "Apple's guides to flexible shapes, typed execution and transformers on the Neural Engine"
MOST_AXES = 5

_HALF = np.finfo(np.float16)
_HEAVY = ("conv", "conv_transpose", "linear", "matmul", "scaled_dot_product_attention", "lstm")
_WITH_INDICES = ("gather", "gather_nd", "gather_along_axis", "range_1d", "shape", "topk", "reduce_argmax")


def _inputs(inputs: dict[str, Input], ios: int) -> Iterator[LintFinding]:
    listed = [name for name, given in inputs.items() if given.choices]
    for name, given in inputs.items():
        if len(given.choices) > MOST_CHOICES:
            yield LintFinding(name, "input", "refused", f"has more than {MOST_CHOICES} enumerated shapes")
        if name in listed[1:] and ios < 18:
            yield LintFinding(name, "input", "refused", "has enumerated shapes, which before iOS 18 only one input may")
        if not given.choices and any(most is None for _, most in given.bounds):
            yield LintFinding(name, "input", "refused", "has a length with no upper bound")
        elif not given.choices and any(least != most for least, most in given.bounds):
            why = "takes a range of shapes, where the Neural Engine wants a fixed shape or enumerated ones"
            yield LintFinding(name, "input", "limit", why)


class _Linter:
    def __init__(self, checkpoint: CoreMLCheckpoint) -> None:
        program, self._checkpoint = checkpoint.program, checkpoint
        self._maker = {output.name: one for one in program.operations for output in one.outputs}
        self._carried = program.carried(*program.inputs)

    def _origin(self, operation: MilOperation) -> str:
        """The kind of operation that its input comes from."""
        maker = self._maker.get(str(operation.arguments.get("x")))
        while maker and maker.kind in MOVES:
            maker = self._maker.get(str(maker.arguments.get("x")))
        return maker.kind if maker else ""

    def placement(self, operation: MilOperation) -> Iterator[LintFinding]:
        name, kind, output = operation.name, operation.kind, operation.outputs[0]
        if len(output.shape) > MOST_AXES:
            yield LintFinding(name, kind, "refused", f"has more than {MOST_AXES} axes")
        if output.dtype == "fp32" and kind in _HEAVY:
            yield LintFinding(name, kind, "limit", "computes in float32, and the Neural Engine only in float16")
        elif output.dtype == "fp32" and kind not in MOVES:
            yield LintFinding(name, kind, "cpu", "computes in float32")
        elif output.dtype.startswith("int") or kind in _WITH_INDICES:
            yield LintFinding(name, kind, "cpu", "works on integers or indices")
        elif kind in ("conv", "linear") and len(output.shape) != 4:
            yield LintFinding(name, kind, "slow", "is not laid out as (batch, channels, 1, time)")
        elif kind in ("reshape", "transpose"):
            yield LintFinding(name, kind, "slow", "may copy its tensor")

    def hazards(self, operation: MilOperation) -> Iterator[str]:
        kind, narrow = operation.kind, operation.outputs[0].dtype == "fp16"
        if kind == "log" and self._origin(operation) == "softmax":
            yield "of a softmax loses every probability under 6e-8: subtract the largest score instead"
        if kind == "log" and operation.name not in self._carried:
            yield "works on positions, as WavLM's buckets do, and float16 picks wrong ones: use a table of integers"
        if kind in ("reduce_sum", "reduce_mean") and narrow and self._origin(operation) in ("square", "pow"):
            yield "adds up squares, which overflow for values above 255"
        for key, given in operation.arguments.items():
            tensor = given if isinstance(given, Tensor) else self._checkpoint.constants.get(str(given))
            if tensor is None or not tensor.size or not is_float(tensor.dtype) or kind == "clip":
                continue
            if self._checkpoint.missing and tensor.size >= 10:
                continue
            sizes = np.abs(tensor.read().astype(np.float32))
            if not np.isfinite(sizes).all():
                yield "has a constant that isn't finite: a mask should be about -1e4"
            elif sizes.max() >= _HALF.max:
                yield "has a constant at or beyond 65,504, where float16 ends"
            elif kind != "log" and (key == "epsilon" or (kind == "add" and sizes.size == 1)) and _vanishes(sizes.max()):
                yield "has an epsilon of 6e-8 or less, which float16 can't hold"


def _vanishes(value: float) -> bool:
    return bool(0 < value <= _HALF.smallest_subnormal)


def lint(checkpoint: CoreMLCheckpoint) -> Linted:
    program, linter = checkpoint.program, _Linter(checkpoint)
    findings = list(_inputs(program.inputs, program.ios))
    for operation in (one for one in program.operations if one.outputs and not one.is_constant):
        findings += linter.placement(operation)
        findings += [LintFinding(operation.name, operation.kind, "float16", why) for why in linter.hazards(operation)]
    return Linted("ane", findings, SOURCE)
