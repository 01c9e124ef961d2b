"""One side normalises its input, and the other doesn't."""

from collections.abc import Iterator

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.verification.suspect import Finding, Suspect


def _forms(values: Array) -> Iterator[tuple[str, Array]]:
    inner = tuple(range(values.ndim > 1, values.ndim))
    for axes in dict.fromkeys([inner, *((axis,) for axis in inner), tuple(range(values.ndim))]):
        centred = values - values.mean(axes, keepdims=True)
        over = f"over axis {' and '.join(map(str, axes))}"
        for lost in (0, 1):
            if values.size > values.sum(axes).size:
                spread = np.sqrt(values.var(axes, ddof=lost, keepdims=True) + 1e-7)
                yield f"to zero mean and unit variance {over}", centred / spread
        yield f"to zero mean {over}", centred
    yield "to a peak of 1", values / (np.abs(values).max(inner, keepdims=True) + 1e-12)
    yield "to the range of 16-bit samples", values * 32_768


def _fits(name: str, how: str, on_port: bool, suspect: Suspect) -> bool:
    given = suspect.inputs[name]
    if suspect.failure.reference.case.variation == "level" and suspect.views[-1].slack:
        return True  # near silence it is the epsilon that decides, and that is not known
    values = dict(_forms(given)).get(how)
    test = suspect.mends if on_port else suspect.reproduces
    return values is None or test(inputs=suspect.inputs | {name: values.astype(given.dtype)}, loose=True)


def input_normalisation(suspect: Suspect) -> Finding | None:
    name = next((name for name, values in suspect.inputs.items() if is_float(values.dtype)), None)
    if name is None or any(suspect.reference.weights_of(pair.reference) for pair in suspect.earlier):
        return None
    cause = "input normalisation"
    forms = [how for how, _ in _forms(suspect.inputs[name])]
    fitting = [(how, on_port) for how in forms for on_port in (True, False) if _fits(name, how, on_port, suspect)]
    if not fitting:
        return None
    how, on_port = fitting[0]

    def holds(other: Suspect) -> bool:
        """On a batch of one, several forms are the same."""
        return any(_fits(name, *form, other) for form in fitting)

    if on_port:
        return Finding(
            cause, f"Bring the port's input {how}.", "With its input normalised, the error goes.", holds=holds
        )
    evidence = f"With its input brought {how}, the reference gives what the port does."
    return Finding(cause, "Take the normalisation out of the port.", evidence, holds=holds)
