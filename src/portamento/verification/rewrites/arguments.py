"""One call is given another argument, or is to another function."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from portamento.model.tape import Call
from portamento.tensors import Array
from portamento.verification.causes.activation import FUNCTIONS
from portamento.verification.rewrites.experiment import Experiment, Rewrite

_ACTIVATIONS = {"relu", "relu6", "gelu", "silu", "sigmoid", "tanh", "elu", "softplus", "mish", "hardswish", "leaky_relu"}
_ALONG_AN_AXIS = {"softmax", "log_softmax", "mean", "sum", "std", "var", "amax", "cumsum", "normalize", "norm", "glu"}
_AVERAGE = ("padding counted in a pool's average", (True, False))
_CEILING = ("a pool's ceil mode (another length)", (True, False))
_CHOICES: Mapping[str, Mapping[str, tuple[str, tuple[Any, ...]]]] = {
    "stft": {
        "center": ("STFT centring (its padding, a shift in time)", (True, False)),
        "pad_mode": ("another kind of padding", ("reflect", "constant", "replicate")),
        "normalized": ("STFT normalisation (a constant scale)", (True, False)),
    },
    "interpolate": {
        "mode": ("another interpolation mode", ("nearest", "nearest-exact", "linear", "bilinear", "area")),
        "align_corners": ("interpolation's aligned corners", (True, False)),
    },
    "avg_pool1d": {"count_include_pad": _AVERAGE, "ceil_mode": _CEILING},
    "avg_pool2d": {"count_include_pad": _AVERAGE, "ceil_mode": _CEILING},
    "max_pool1d": {"ceil_mode": _CEILING},
    "max_pool2d": {"ceil_mode": _CEILING},
}
"""For each function's argument: the cause, and the values to try."""
_WINDOWS = {"Hann": np.hanning, "Hamming": np.hamming, "Blackman": np.blackman, "rectangular": np.ones}


def choices(experiment: Experiment) -> Iterator[Rewrite]:
    for index, step in experiment.steps(_CHOICES):
        for key, (cause, values) in _CHOICES[step.operation.name].items():
            own = step.operation.arguments.get(key, "its default")
            for value in (value for value in values if value != own):
                changed = {key: value} | ({"align_corners": None} if key == "mode" else {})
                yield Rewrite(cause, f"{key}={own}", f"{key}={value}", index, experiment.changed(index, **changed))


def _windowed(kind: str, periodic: bool, call: Call) -> Any:
    length = call.arguments.get("win_length") or call.arguments["n_fft"]
    return call(window=_WINDOWS[kind](length + periodic)[:length].astype(np.float32))


def window(experiment: Experiment) -> Iterator[Rewrite]:
    for index, _ in experiment.steps(["stft", "istft"]):
        for kind in _WINDOWS:
            for periodic in (True, False):
                becomes = f"a {'periodic' if periodic else 'symmetric'} {kind} window"
                edits = experiment.at(index, partial(_windowed, kind, periodic))
                yield Rewrite("another STFT window", "its own window", becomes, index, edits)


def _spread(function: str, lost: int, call: Call) -> Array:
    own = np.asarray(call())
    axes = call.arguments.get("dim")
    axes = tuple(axes) if isinstance(axes, list) else axes
    return np.asarray(getattr(np, function)(call.arguments["input"], axes, ddof=lost), own.dtype).reshape(own.shape)


def variance(experiment: Experiment) -> Iterator[Rewrite]:
    said = "a variance over n", "a variance over n - 1"
    for index, step in experiment.steps(["std", "var"]):
        for lost in (0, 1):
            edits = experiment.at(index, partial(_spread, step.operation.name, lost))
            yield Rewrite("biased or unbiased variance", said[1 - lost], said[lost], index, edits)


def other_axis(experiment: Experiment) -> Iterator[Rewrite]:
    for index, step in experiment.steps(_ALONG_AN_AXIS):
        name, own = step.operation.name, step.operation.arguments.get("dim")
        values = experiment.branch.value(step.reads[0])
        if values is None or own is None:
            continue
        axes: list[Any] = list(range(1, values.ndim))
        axes += [] if name.endswith(("softmax", "glu", "cumsum")) else [tuple(axes)]
        for axis in axes:
            edits = experiment.changed(index, dim=axis)
            yield Rewrite(f"{name} over another axis", f"axis {own}", f"axis {axis}", index, edits)


def _activated(function: str, call: Call) -> Array:
    values = call.arguments["input"]
    return np.asarray(FUNCTIONS[function](values.astype(np.float64)), values.dtype)


def activation(experiment: Experiment) -> Iterator[Rewrite]:
    branch = experiment.branch
    for index, step in experiment.steps(_ACTIVATIONS):
        given, made = branch.value(step.reads[0]), branch.result(index)
        if given is None or made is None:
            continue
        sample, wanted = given.ravel()[:4096].astype(np.float64), made.ravel()[:4096]
        misses = {name: np.abs(function(sample) - wanted).max() for name, function in FUNCTIONS.items()}
        own = min(misses, key=misses.__getitem__)
        was = own if misses[own] < 1e-5 * np.abs(wanted).max() else step.operation.name
        # A block often makes the same mistake in each of its activations.
        alike = [at for at, other in experiment.steps([step.operation.name]) if other.layer == step.layer]
        for function in (function for function in FUNCTIONS if function != was):
            for steps in dict.fromkeys([(index,), tuple(alike)]):
                edits = experiment.at_each(dict.fromkeys(steps, partial(_activated, function)))
                yield Rewrite("another activation", was, function, index, edits)


def _other_half_gates(call: Call) -> Any:
    axis = call.arguments.get("dim", -1)
    return call(input=np.concatenate(np.split(call.arguments["input"], 2, axis)[::-1], axis))


def _neighbours_gate(call: Call) -> Any:
    values, axis = call.arguments["input"], call.arguments.get("dim", -1)
    order = np.arange(values.shape[axis]).reshape(-1, 2).T.ravel()
    return call(input=values.take(order, axis))


def halves(experiment: Experiment) -> Iterator[Rewrite]:
    cause, was, becomes = "GLU halves swapped (the gate's order)", "the gate in its own half", "the other half as the gate"
    for index, _ in experiment.steps(["glu"]):
        yield Rewrite(cause, was, becomes, index, experiment.at(index, _other_half_gates))
        edits = experiment.at(index, _neighbours_gate)
        yield Rewrite("GLU halves interleaved", "two halves", "even and odd channels", index, edits)
    branch = experiment.branch
    for index, step in experiment.steps(["mul"]):
        # Written out, each factor is a half, or the activation of one.
        gated = [(key, branch.steps[branch.makers[key]].reads[0] if branch.made_by(key) in _ACTIVATIONS else key) for key in step.reads]
        if len(gated) != 2 or all(key == half for key, half in gated):
            continue
        (first, first_half), (second, second_half) = gated

        def swapped(other: Experiment, index: int = index, gated: Any = gated) -> Any:
            (first, first_half), (second, second_half) = gated
            edits: dict[int, Any] = {}
            for key, half, opposite, slot in ((first, first_half, second_half, "input"), (second, second_half, first_half, "other")):
                at, name = (index, slot) if key == half else (branch.makers[key], "input")
                edits |= experiment.using(at, opposite, partial(_given, name))(other)
            return edits

        if first_half != second_half and all(half in branch.makers for half in (first_half, second_half)):
            yield Rewrite(cause, was, becomes, index, swapped)


def _given(name: str, call: Call, values: Array) -> Any:
    return call(**{name: values})
