"""Find the tensors that one int8 scale can't hold: a huge constant, such as a mask's, beside ordinary values.

Nothing is run. Huge constants are followed through the graph, and every other value is taken to be near 1.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import numpy_helper

from portamento.backends.findings import LintFinding
from portamento.tensors import Array, Checkpoint
from portamento.tensors.dtypes import is_float

HUGE = 1e3
"""With this at the end of the scale, all that is within 4 of zero falls on one level."""

_SUMS = ("Add", "Sub", "Sum")
_CHOICES = {"Where": slice(1, None), "Concat": slice(None), "Pad": slice(0, None, 2)}  # the inputs that are chosen from
_MOVES = (
    *("Cast", "Expand", "Flatten", "Gather", "Identity", "Neg", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Trilu", "Unsqueeze", "Dropout"),
)


@dataclass(frozen=True)
class _Reach:
    peak: float = 1.0
    """The largest magnitude that the graph's constants give it."""
    mixed: bool = False
    """It has that peak, and also values so much smaller that they would round to zero."""


def _of_constant(values: Array) -> _Reach:
    if not is_float(values.dtype):
        return _Reach()
    sizes = np.abs(values.astype(np.float64))
    sizes = sizes[sizes > 0]
    if not sizes.size:
        return _Reach(0.0)
    peak = float(sizes.max())
    return _Reach(peak, peak >= HUGE and bool(np.median(sizes) < peak / HUGE))


class _Reaches:
    def __init__(self, carried: Collection[str], constants: Checkpoint) -> None:
        self._carried = carried
        self._constants = constants
        self._known: dict[str, _Reach] = {}

    def of(self, name: str) -> _Reach:
        if name not in self._known and name in self._constants:
            self._known[name] = _of_constant(self._constants[name].read())
        return self._known.get(name, _Reach())

    def follow(self, node: Any) -> None:
        self._known |= dict.fromkeys(node.output, self._result(node))

    def forget(self, node: Any) -> None:
        self._known |= dict.fromkeys(node.output, _Reach())

    def _result(self, node: Any) -> _Reach:
        operator, names = node.op_type, list(node.input)
        attributes = {one.name: one for one in node.attribute}
        if operator == "ConstantOfShape" and "value" in attributes:
            return _of_constant(numpy_helper.to_array(attributes["value"].t))
        if operator == "Constant":
            stated = attributes.get("value_float")
            return _Reach(abs(stated.f)) if stated else self.of(node.output[0])
        if operator in _MOVES:
            return self.of(names[0])
        if operator in _SUMS or operator in _CHOICES:
            return self._together(list(filter(None, names[_CHOICES.get(operator, slice(None))])))
        if operator == "Mul":
            factors = [self.of(name) for name in names]
            return _Reach(math.prod(one.peak for one in factors), any(one.mixed for one in factors))
        if operator == "Div" and (divisor := self.of(names[1]).peak):
            return _Reach(self.of(names[0]).peak / divisor, self.of(names[0]).mixed)
        return _Reach()

    def _together(self, names: list[str]) -> _Reach:
        peak = max(self.of(name).peak for name in names)
        drowned = any(name in self._carried and self.of(name).peak <= peak / HUGE for name in names)
        return _Reach(peak, any(self.of(name).mixed for name in names) or (peak >= HUGE and drowned))


def swamped(
    nodes: Sequence[Any], carried: Collection[str], constants: Checkpoint, in_int8: Collection[str]
) -> Iterator[LintFinding]:
    """`carried` are the values that depend on the inputs. `in_int8` are the operators that a device may round.

    So a Where that puts -inf straight into a float Softmax is no finding.
    """
    reaches = _Reaches(carried, constants)
    for node in nodes:
        reaches.follow(node)
        rounded = node.op_type in in_int8 or node.op_type in _SUMS
        if not rounded or node.output[0] not in carried:
            continue
        data = [name for name in node.input if name in carried] + [node.output[0]]
        if peaks := [reaches.of(name).peak for name in data if reaches.of(name).mixed]:
            reason = f"ordinary values share one scale with a constant of about {max(peaks):.0e}, and all round to zero"
            yield LintFinding(node.name or node.output[0], node.op_type, "int8", reason)
            reaches.forget(node)  # the nodes after it are only its victims
