"""Another activation function, or another form of GELU."""

import math
from collections.abc import Callable, Iterator
from itertools import permutations

import numpy as np

from portamento.speech.ctc import log_softmax
from portamento.tensors import Array
from portamento.tensors.size import gap
from portamento.verification.layout import layouts
from portamento.verification.suspect import Finding, Suspect, View

_ERROR_IN_THE_SAMPLE = 0.3
_SAMPLE = 20_000
_GLANCE = 256


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "no activation": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "exact GELU": lambda x: x * (0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))),
    "GELU's tanh form": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "GELU's sigmoid form": lambda x: x * _sigmoid(1.702 * x),
    "SiLU": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "ELU": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "hard sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hard swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    **{f"leaky ReLU ({s})": lambda x, s=s: np.maximum(x, s * x) for s in (0.01, 0.1, 0.2)},
}


def _arguments(suspect: Suspect, view: View) -> Iterator[Array]:
    """What the activation may have been applied to: a recent value, or half of one, as in a gated unit."""
    for _, values in suspect.recent():
        halves = [
            half
            for axis, length in enumerate(values.shape)
            if values.size == 2 * view.reference.size and length % 2 == 0
            for half in np.split(values, 2, axis)
        ]
        for part in halves or [values]:
            yield from (layout.apply(part) for layout in layouts(part.shape, view.reference.shape)[:2])


def _may_fit(f: Array, g: Array, reference: Array, port: Array) -> bool:
    """A glance at a few values, since there are hundreds of pairs of functions to try."""
    f, g, reference, port = (values[:_GLANCE] for values in (f, g, reference, port))
    error = np.abs(reference - port)
    added = np.abs(reference + g - f - port).sum() <= 0.7 * error.sum()
    return bool(added or np.abs(reference * g - port * f).sum() <= 0.7 * (error * np.abs(f)).sum() or not error.any())


def _found(right: str, wrong: str) -> Finding:
    return Finding("another activation", f"Use {right}.", f"The reference applies {right}, and the port {wrong}.")


def other_activation(suspect: Suspect) -> Finding | None:
    for view in (view for view in suspect.views if view.reference.shape == view.port.shape and view.reference.ndim):
        chosen = np.random.default_rng(0).permutation(view.reference.size)[:_SAMPLE]
        reference, port = view.reference.reshape(-1)[chosen], view.port.reshape(-1)[chosen]
        # A sample that has none of the error would fit any two functions that are alike.
        erring = gap(reference, port).rms > _ERROR_IN_THE_SAMPLE * view.error.rms
        for argument in _arguments(suspect, view) if erring else ():
            x = argument.reshape(-1)[chosen].astype(np.float64)
            if not np.ptp(x):
                continue  # any two functions differ by some constant there
            results = {name: function(x) for name, function in FUNCTIONS.items()}
            pairs = list(permutations(results.items(), 2))
            # Those that give the reference's value outright go first: several pairs can share one difference.
            outright = {name: np.allclose(f[:64], reference[:64], 1e-3, 1e-4) for name, f in results.items()}
            pairs.sort(key=lambda pair: not outright[pair[0][0]])
            for (right, f), (wrong, g) in (pair for pair in pairs if _may_fit(pair[0][1], pair[1][1], reference, port)):
                # The result may then be added to a residual, or gate another value.
                sound = np.abs(f) > 1e-2
                gated = sound.mean() > 0.3 and not view.agree(reference[sound], port[sound])
                if view.agree(reference + g - f, port) or (
                    gated and view.agree((reference * g)[sound] / f[sound], port[sound])
                ):
                    return _found(right, wrong)
        if view.agree(np.exp(view.reference), view.port) and np.allclose(view.port.sum(-1), 1, 1e-3):
            return _found("log-softmax", "softmax")
        if view.agree(view.reference, np.exp(view.port)) and np.allclose(view.reference.sum(-1), 1, 1e-3):
            return _found("softmax", "log-softmax")
        forms = {"log-softmax": log_softmax, "softmax": lambda x: np.exp(log_softmax(x))}
        for name, form in forms.items():
            if view.agree(form(view.port), view.reference):
                return _found(name, "something before it")
            if view.agree(form(view.reference), view.port):
                return _found("no softmax", name)
    return None
