"""The Relu or Clip that a quantiser dropped, because the ends of the grid that follows it do the same."""

import math
import re

import onnx_ir as ir

Limits = tuple[float | None, float | None]

_NAMED = re.compile(r"/([A-Za-z]+)(_\d+)?_output_\d+$")
_EXACTLY = 3e-7  # a float32 scale, times a count of steps
_NEVER_NEGATIVE = ("Relu", "Sigmoid", "HardSigmoid", "Softmax", "Softplus", "Exp", "Abs", "Sqrt")
_KEEP_SIGN = re.compile(r"Pool$|^(Reshape|Transpose|Squeeze|Unsqueeze|Flatten|Slice|Split|Gather|Identity)$")


def _round_number(value: float, digits: int, within: float) -> float | None:
    nearest = float(f"{value:.{digits}g}")
    return nearest if math.isclose(nearest, value, rel_tol=_EXACTLY, abs_tol=within) else None


def _never_negative(value: ir.Value | None) -> bool:
    node = value.producer() if value is not None else None
    if node is None:
        return False
    return node.op_type in _NEVER_NEGATIVE or bool(_KEEP_SIGN.search(node.op_type) and _never_negative(node.inputs[0]))


def dropped_limits(x: ir.Value, step: float, low: float, high: float, by_name: bool) -> Limits:
    """What to clip `x` to, given the least and the most that its grid holds.

    A limit that the model set is a round number, and one that calibration found is not. Only the first kind is
    part of the model. `by_name`: if an activation was dropped, `x` has taken the name of its output.
    """
    node = x.producer()
    if node is None:
        return None, None
    named = _NAMED.search(x.name or "") if by_name else None
    if (named and named[1] not in ("Relu", "Clip")) or node.op_type in ("Clip", "Tanh") or _never_negative(x):
        return None, None
    if low == 0:
        return 0.0, None if named and named[1] == "Relu" else _round_number(high, 2, 0)
    # The zero point is a whole number, which moves both ends by up to half a step.
    near = 0.501 * step
    if _round_number(high - low, 2, 0) is not None:
        return _round_number(low, 2, near), _round_number(high, 2, near)
    if named and named[1] == "Clip":
        return _round_number(low, 1, near), _round_number(high, 1, near)
    return None, None
