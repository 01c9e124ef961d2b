"""One call is given another argument, or is to another function."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from portamento.model.tape import Call
from portamento.tensors import Array
from portamento.verification.causes.activation import FUNCTIONS
from portamento.verification.rewrites.experiment import Experiment, Rewrite

ACTIVATIONS = {
    "relu",
    "relu6",
    "gelu",
    "silu",
    "sigmoid",
    "tanh",
    "elu",
    "softplus",
    "mish",
    "hardswish",
    "hardsigmoid",
    "leaky_relu",
}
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
    "group_norm": {"num_groups": ("a norm's number of groups", (1, 2, 4, 8, 16, 32))},
    "avg_pool1d": {"count_include_pad": _AVERAGE, "ceil_mode": _CEILING},
    "avg_pool2d": {"count_include_pad": _AVERAGE, "ceil_mode": _CEILING},
    "max_pool1d": {"ceil_mode": _CEILING},
    "max_pool2d": {"ceil_mode": _CEILING},
}
"""For each function's argument: the cause, and the values to try."""
_WINDOWS: Mapping[str, Callable[[int], Array]] = {
    "Hann": np.hanning,
    "Hamming": np.hamming,
    "Blackman": np.blackman,
    "rectangular": np.ones,
}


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
                yield Rewrite("another STFT window", f"{experiment.own} window", becomes, index, edits)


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
    for index, step in experiment.steps(ACTIVATIONS):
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
