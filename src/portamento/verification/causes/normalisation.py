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


def input_normalisation(suspect: Suspect) -> Finding | None:
    name = next((name for name, values in suspect.inputs.items() if is_float(values.dtype)), None)
    if name is None or any(suspect.reference.weights_of(pair.reference) for pair in suspect.earlier):
        return None
    for how, values in _forms(suspect.inputs[name]):
        inputs = suspect.inputs | {name: values.astype(suspect.inputs[name].dtype)}
        if suspect.mends(inputs=inputs, loose=True):
            return Finding(
                "input normalisation", f"Bring the port's input {how}.", "With its input normalised, the error goes."
            )
        if suspect.reproduces(inputs=inputs, loose=True):
            evidence = f"With its input brought {how}, the reference gives what the port does."
            return Finding("input normalisation", "Take the normalisation out of the port.", evidence)
    return None
