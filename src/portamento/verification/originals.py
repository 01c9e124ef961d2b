"""Find the weights that a lossy port's were rounded from, so that its rounding can be taken out."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations

import numpy as np

from portamento.model import Arrays
from portamento.model import Divergence
from portamento.verification.verdict import Verdict
from portamento.tensors import Array, Rounded, Shape, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT16, FLOAT32, is_float

_SAMPLE = 256
_ADDED = re.compile(r"(_(to_fp16|cast_fp16|quantized|palettized|sparsified))+$")


def plain_name(name: str) -> str:
    """Without what coremltools does to a name."""
    return _ADDED.sub("", name).replace(".", "_")


def rounds_to(exact: Array, stored: Tensor, leeway: float = 0.0) -> bool:
    """Whether `stored` is the rounding of `exact`, or of values that differ from it by at most the share `leeway`."""
    if leeway:
        reach = np.abs(exact) * leeway
        exact = np.clip(stored.read().astype(exact.dtype), exact - reach, exact + reach)
    if isinstance(stored, Rounded):
        return stored.fits(exact)
    values = stored.read()
    with np.errstate(invalid="ignore", over="ignore"):
        allowed = np.spacing(np.abs(values)).astype(FLOAT32) * 0.51 + np.abs(exact) * 2e-6
        return bool(((np.abs(exact - values) <= allowed) | (exact == values)).all())


def _arrangements(values: Array, shape: Shape) -> Iterator[Array]:
    yield values.reshape(shape)
    if values.squeeze().ndim == 2:
        yield values.squeeze().T.reshape(shape)
    if shape[0] % 4 == 0 and len(shape) < 3:  # every library has its own order of an LSTM's gates
        gates = values.reshape(4, -1)
        yield from (gates[list(order)].reshape(shape) for order in list(permutations(range(4)))[1:])


def find_originals(verdict: Verdict, ours: Tensors, theirs: Tensors) -> tuple[Arrays, list[str]]:
    """The reference's values for the port's rounded weights, and the names of those that have none. Sets level 1."""
    by_size, exact, lost, used = defaultdict(list), {}, [], set()
    for name, tensor in ours.items():
        if is_float(tensor.dtype):
            by_size[tensor.size].append(name)
    for name, stored in theirs.items():
        namesakes = [one for one in by_size[stored.size] if f"_{plain_name(name)}".endswith(f"_{plain_name(one)}")]
        sample = stored.read().ravel()[:_SAMPLE].astype(FLOAT32)
        found = (
            (twin, values)
            for twin in dict.fromkeys(namesakes + by_size[stored.size])
            for values in _arrangements(ours[twin].read().astype(FLOAT32, copy=False), stored.shape)
            if _near(values, sample) and rounds_to(values, stored)
        )
        twin, values = next(found, ("", None))
        used.add(twin)
        # A namesake with a dot in it is a parameter's own path. A tracer's `weight_3` is just a count.
        if values is None and any("." in one or one == name for one in namesakes):
            evidence = f"{name} is not {namesakes[0]}, nor a rounding of it."
            verdict.fail("weights", Divergence(namesakes[0], "different weights", evidence=(evidence,)))
        elif values is None:
            lost.append(name)
        elif isinstance(stored, Rounded) or stored.dtype == FLOAT16:
            exact[name] = values
    if theirs and not lost and not verdict.first_divergence and all(used.issuperset(n) for n in by_size.values()):
        verdict.levels.weights = "passed"
    return exact, [name for name in lost if isinstance(theirs[name], Rounded) or theirs[name].dtype == FLOAT16]


def _near(values: Array, sample: Array) -> bool:
    """A quick look, before the whole tensor is decompressed again."""
    start = values.ravel()[: sample.size]
    return bool(np.abs(start - sample).sum() <= np.abs(start).sum() + 1e-6 * sample.size)
