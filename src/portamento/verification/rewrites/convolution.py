"""The kind and side of padding, and a convolution's dilation and stride."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from portamento.model.tape import Call
from portamento.tensors import Array
from portamento.verification.rewrites.experiment import Experiment, Rewrite

KIND, SIDE = "another kind of padding", "padding on another side (a shift in time)"
_MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}
"""torch's names, and NumPy's."""
_CONVS = ("conv1d", "conv2d")
_POOLS = ("avg_pool1d", "max_pool1d", "avg_pool2d", "max_pool2d")

Sides = tuple[int, int]


def _padded(values: Array, sides: list[Sides], mode: str = "constant") -> Array:
    """Along its last axes. Less than none crops."""
    sides = [(0, 0)] * (values.ndim - len(sides)) + sides
    kept = tuple(slice(max(-a, 0), length - max(-b, 0)) for (a, b), length in zip(sides, values.shape, strict=True))
    numpy_mode: Any = _MODES[mode]
    return np.asarray(np.pad(values[kept], np.maximum(sides, 0), numpy_mode))


def _said(mode: str) -> str:
    return "zero padding" if mode == "constant" else f"{mode} padding"


def _shares(total: int, left: int) -> dict[str, Sides]:
    """Ways to share out padding. They go by name, since the total may depend on the input's length."""
    half = total // 2
    return {
        "all padding on the left": (total, 0),
        "all padding on the right": (0, total),
        "padding on both sides": (half, total - half),
        "padding on both sides, the odd one on the left": (total - half, half),
        "the two sides' padding exchanged": (total - left, left),
        "one more on the left and one less on the right": (left + 1, total - left - 1),
        "one less on the left and one more on the right": (left - 1, total - left + 1),
    }


def _sides_of(call: Call) -> list[Sides]:
    amounts = [int(amount) for amount in call.arguments["pad"]]
    return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


def _pad_as(mode: str, call: Call) -> Array:
    return _padded(call.arguments["input"], _sides_of(call), mode)


def _pad_shared(share: str, axis: int, call: Call) -> Any:
    sides = _sides_of(call)
    sides[axis] = _shares(sum(sides[axis]), sides[axis][0])[share]
    return call(pad=[amount for pair in sides[::-1] for amount in pair])


def padding(experiment: Experiment) -> Iterator[Rewrite]:
    for index, step in experiment.steps(["pad"]):
        mode, amounts = step.operation.arguments.get("mode", "constant"), step.operation.arguments["pad"]
        for other in (other for other in _MODES if other != mode):
            yield Rewrite(KIND, _said(mode), _said(other), index, experiment.at(index, partial(_pad_as, other)))
        for axis, (left, right) in enumerate(list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]):
            for share, sides in _shares(left + right, left).items() if left or right else ():
                if sides != (left, right):
                    edit = partial(_pad_shared, share, axis)
                    yield Rewrite(
                        SIDE, f"padding of {(left, right)}", f"padding of {sides}", index, experiment.at(index, edit)
                    )


class _Window:
    """A convolution's settings, each with an entry for every axis that it slides along."""

    def __init__(self, arguments: Any, kernel: tuple[int, ...]) -> None:
        def each(key: str, default: int) -> list[int]:
            return [int(one) for one in np.broadcast_to(arguments.get(key, default), len(kernel))]

        self.kernel, self.stride, self.dilation = kernel, each("stride", 1), each("dilation", 1)
        self.reach = [(size - 1) * dilation for size, dilation in zip(kernel, self.dilation, strict=True)]
        if isinstance(named := arguments.get("padding"), str):
            self.sides = [(reach // 2, reach - reach // 2) if named == "same" else (0, 0) for reach in self.reach]
        else:
            self.sides = [(amount, amount) for amount in each("padding", 0)]

    @classmethod
    def of(cls, call: Call) -> "_Window":
        return cls(call.arguments, call.arguments["weight"].shape[2:])


def _convolved(call: Call, sides: list[Sides], mode: str = "constant", **changed: Any) -> Any:
    return call(input=_padded(call.arguments["input"], sides, mode), padding=0, **changed)


def _conv_padded_as(mode: str, call: Call) -> Any:
    return _convolved(call, _Window.of(call).sides, mode)


def _conv_with_sides(sides: list[Sides], call: Call) -> Any:
    return _convolved(call, sides)


def _conv_same(call: Call) -> Any:
    """TensorFlow's and Flax's SAME, which depends on the length."""
    window, sides = _Window.of(call), []
    for length, stride, reach in zip(call.arguments["input"].shape[2:], window.stride, window.reach, strict=True):
        total = max((math.ceil(length / stride) - 1) * stride + reach + 1 - length, 0)
        sides.append((total // 2, total - total // 2))
    return _convolved(call, sides)


def _dilated(dilation: list[int], left_share: float | None, call: Call) -> Any:
    """The padding usually follows the dilation. `left_share` of the change is on the left; None changes none."""
    window, sides = _Window.of(call), []
    for size, new, reach, (left, right) in zip(window.kernel, dilation, window.reach, window.sides, strict=True):
        more = 0 if left_share is None else (size - 1) * new - reach
        on_the_left = int(more * (left_share or 0))
        sides.append((left + on_the_left, right + more - on_the_left))
    return _convolved(call, sides, dilation=dilation)


def _strided(stride: list[int], left_share: float, call: Call) -> Any:
    """A codec pads by the kernel less the stride, so its padding follows too."""
    window, sides = _Window.of(call), []
    for old, new, (left, right) in zip(window.stride, stride, window.sides, strict=True):
        on_the_left = int((old - new) * left_share)
        sides.append((left + on_the_left, right + old - new - on_the_left))
    return _convolved(call, sides, stride=stride)


def _with_entry(values: list[Any], axis: int, value: Any) -> list[Any]:
    return [value if at == axis else one for at, one in enumerate(values)]


def _shown(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def convolution(experiment: Experiment) -> Iterator[Rewrite]:
    for index, step in experiment.steps(_CONVS):
        weight = experiment.branch.value(step.reads[1])
        if weight is None:
            continue
        window, at = _Window(step.operation.arguments, weight.shape[2:]), partial(experiment.at, index)
        was = f"padding of {_shown(window.sides)}"
        for mode in list(_MODES)[1:] if np.any(window.sides) else ():
            yield Rewrite(KIND, _said("constant"), _said(mode), index, at(partial(_conv_padded_as, mode)))
        if max(window.stride) > 1:
            yield Rewrite(SIDE, was, "SAME padding, which puts the odd one on the right", index, at(_conv_same))
        for axis, (left, right) in enumerate(window.sides):
            shares = [*_shares(left + right, left).values(), *_shares(window.reach[axis], 0).values(), (0, 0)]
            for sides in (one for one in dict.fromkeys(shares) if one != (left, right)):
                cause = SIDE if sum(sides) == left + right else "another amount of padding (a shift in time)"
                changed = _with_entry(window.sides, axis, sides)
                yield Rewrite(
                    cause, was, f"padding of {_shown(changed)}", index, at(partial(_conv_with_sides, changed))
                )
        yield from _spacings(experiment, index, window)


def _spacings(experiment: Experiment, index: int, window: _Window) -> Iterator[Rewrite]:
    given = [number for number in experiment.numbers if type(number) is int and 0 < number <= 1024]

    def choices(own: list[int]) -> list[list[int]]:
        numbers = dict.fromkeys([1, *given, 2, 3, 4, 2 * max(own), max(max(own) // 2, 1)])
        found = [_with_entry(own, axis, number) for number in numbers for axis in range(len(own))]
        found += [[number] * len(own) for number in numbers] + [own[::-1]] if len(own) > 1 else []
        return [one for one in found if one != own]

    for dilation in choices(window.dilation) if max(window.kernel) > 1 else ():
        was, becomes = (f"a dilation of {_shown(one)}" for one in (window.dilation, dilation))
        for left_share in (0.5, 1.0, None):
            edits = experiment.at(index, partial(_dilated, dilation, left_share))
            yield Rewrite("another dilation", was, becomes, index, edits)
    for stride in choices(window.stride):
        was, becomes = (f"a stride of {_shown(one)}" for one in (window.stride, stride))
        yield Rewrite("another stride", was, becomes, index, experiment.changed(index, stride=stride))
        for left_share in (0.5, 1.0):
            yield Rewrite(
                "another stride", was, becomes, index, experiment.at(index, partial(_strided, stride, left_share))
            )
    for stride, dilation in [(window.dilation, window.stride)] if window.stride != window.dilation else ():
        edits = experiment.changed(index, stride=stride, dilation=dilation)
        yield Rewrite("dilation and stride exchanged", "each in its place", "the two exchanged", index, edits)


def other_strides(experiment: Experiment) -> Iterator[Rewrite]:
    """Of pools and transposed convolutions, which go wrong in fewer ways."""
    numbers = [number for number in experiment.numbers if type(number) is int and 0 <= number <= 1024]
    for index, step in experiment.steps([*_POOLS, "conv_transpose1d", "conv_transpose2d"]):
        transposed = step.operation.name not in _POOLS
        for key in ("stride", "padding", *(["output_padding"] if transposed else [])):
            own = step.operation.arguments.get(key)
            cause = "another stride" if key == "stride" else f"another {key.replace('_', ' ')} (a shift in time)"
            for number in dict.fromkeys([0, 1, *numbers, 2]):
                if own not in (number, [number]):
                    edits = experiment.changed(index, **{key: number})
                    yield Rewrite(cause, f"{key}={own}", f"{key}={number}", index, edits)
