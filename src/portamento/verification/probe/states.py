"""A model that takes its state as inputs is usually given them at rest, where ignoring them changes nothing."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from portamento.model import Arrays, Case, Runner
from portamento.tensors import Array, Shape
from portamento.tensors.dtypes import is_float
from portamento.verification.probe.trying import accepts, outputs_on
from portamento.verification.timing import is_mask, shorter

UNDER_WAY = "a state under way"

_CACHED_FRAMES = 3
_SPREAD = 0.5
_MOST_CONTROLS = 3
_CONTROL_VALUES = 16
_LARGEST_CONTROL = 1000
_FACTOR = 0.7


def state_cases(inputs: Arrays, main: str, reference: Runner) -> Iterator[Case]:
    names = reference.input_names(inputs)
    others = {name: a for name, a in inputs.items() if name != main and not is_mask(names.get(name, name), a)}
    for filled in _fillings({name: a for name, a in others.items() if not a.any()}):
        if accepts(reference, inputs | filled):
            yield Case(UNDER_WAY, inputs | filled, variation="state", extreme=True)
            break
    if cut := _shorter_caches(inputs, others, reference):
        yield Case("shorter caches", cut, variation="state", extreme=True)
    controls = [name for name, a in others.items() if _is_control(a, inputs[main].shape)]
    for name in controls[:_MOST_CONTROLS]:
        values = inputs[name]
        other = np.asarray(values * _FACTOR if is_float(values.dtype) else np.maximum(values - 1, 0), values.dtype)
        if accepts(reference, inputs | {name: other}):
            yield Case(f"another {names.get(name, name)}", inputs | {name: other}, variation="state", extreme=True)


def _is_control(values: Array, main: Shape) -> bool:
    """A speed, a temperature or a speaker's number, and not a sample rate or each item's length."""
    if values.ndim > 1 or not 0 < values.size <= _CONTROL_VALUES or not 0 < values.max() <= _LARGEST_CONTROL:
        return False
    if is_float(values.dtype):
        return values.size == 1 or values.shape != main[:1] or values.max() != 1
    may_be_lengths = values.shape == main[:1] and any(length // 2 < values.max() <= length for length in main[1:])
    return values.dtype.kind in "iu" and values.min() >= 0 and not may_be_lengths


def _fillings(at_rest: Arrays) -> Iterator[Arrays]:
    """Other values for states that are zero or empty, the fullest change first."""
    random = np.random.default_rng(0)

    def noise(name: str) -> np.ndarray:
        shape = [length or _CACHED_FRAMES for length in at_rest[name].shape]
        return np.asarray(random.normal(0, _SPREAD, shape)).astype(at_rest[name].dtype)

    floats = {name: noise(name) for name, a in at_rest.items() if is_float(a.dtype) and a.size > 1}
    caches = {name: noise(name) for name, a in at_rest.items() if is_float(a.dtype) and not a.size}
    offsets = {
        name: np.full_like(a, _CACHED_FRAMES) for name, a in at_rest.items() if a.dtype.kind in "iu" and a.ndim < 2
    }
    positive = {name: np.abs(a) for name, a in floats.items()}  # as a running power or variance has to be
    tried: list[Arrays] = []
    for filled in (floats | caches | offsets, floats | caches, floats, positive, offsets):
        if filled and not any(list(map(id, filled.values())) == list(map(id, old.values())) for old in tried):
            tried.append(filled)
            yield filled


def _shorter_caches(inputs: Arrays, others: Arrays, reference: Runner) -> Arrays | None:
    """Keys and values of fewer frames. They come in pairs, and their length leaves the main output's shape alone."""
    shapes = Counter(a.shape for a in others.values() if is_float(a.dtype) and a.ndim > 2 and a.any())
    shape = next((shape for shape, count in shapes.items() if count > 1), None)
    before = shape and outputs_on(reference, inputs)
    if not shape or not before or shape[-2] < 3:
        return None
    cut = inputs | {name: a[..., : shorter(shape[-2] - 1), :] for name, a in others.items() if a.shape == shape}
    after = outputs_on(reference, cut)
    return cut if after and next(iter(after.values())).shape == next(iter(before.values())).shape else None
