"""Which inputs share a batch, and on what axis."""

from collections.abc import Collection, Mapping
from itertools import islice, product

import numpy as np

from portamento.model import Arrays, Runner
from portamento.tensors.dtypes import is_inexact
from portamento.verification.probe.trying import outputs_on
from portamento.verification.timing import is_mask

_MOST_READINGS = 32
_QUIETER = 0.6  # each further item, than the one before it

Place = tuple[str, int]
"""An input, and one of its axes."""


def rebatched(inputs: Arrays, places: Mapping[str, int], size: int) -> Arrays:
    """Items that are added differ from the others, or a model that mixes its items would not show it."""
    main = next(iter(places))
    result = dict(inputs)
    for name, axis in places.items():
        given = np.moveaxis(inputs[name], axis, 0)
        items = given[np.arange(size) % len(given)]
        for index in range(len(given), size) if given.ndim > 1 and not is_mask(name, given) else ():
            if name == main:
                items[index] = np.flip(items[index], int(np.argmax(items.shape[1:])))
            if is_inexact(items.dtype):
                items[index] *= items.dtype.type(_QUIETER**index)
        result[name] = np.ascontiguousarray(np.moveaxis(items, 0, axis))
    return result


def find_batch(reference: Runner, inputs: Arrays, main: str, in_time: Collection[Place]) -> dict[str, int] | None:
    """The main input goes first. None if the model takes no other batch."""
    axis = int((main, 0) in in_time)
    if inputs[main].ndim < 2 or (main, axis) in in_time:
        return None
    size = inputs[main].shape[axis]
    # Inputs of one shape, such as the states of many layers, are taken to agree.
    groups: dict[tuple[object, ...], list[str]] = {}
    for name, values in inputs.items():
        axes = tuple(at for at, length in enumerate(values.shape[:3]) if length == size and (name, at) not in in_time)
        if name != main and axes:
            groups.setdefault((axes, values.shape, values.dtype), []).append(name)
    choices = [[*key[0], None] for key in groups]  # type: ignore[misc]
    readings = sorted(islice(product(*choices), _MOST_READINGS**2), key=lambda reading: reading.count(None))
    for reading in readings[:_MOST_READINGS]:
        shared = zip(groups.values(), reading, strict=True)
        places = {main: axis} | {name: at for names, at in shared if at is not None for name in names}
        if _is_batch(reference, inputs, places):
            return places
    return None


def _is_batch(reference: Runner, inputs: Arrays, places: Mapping[str, int]) -> bool:
    """Channels that are mixed down leave the outputs' shapes alone."""
    two = outputs_on(reference, rebatched(inputs, places, 2))
    three = two and outputs_on(reference, rebatched(inputs, places, 3))
    return bool(two and three and [a.shape for a in two.values()] != [a.shape for a in three.values()])


def items_are_apart(reference: Runner, inputs: Arrays, main: str) -> bool:
    """Whether the first axis holds items that know nothing of each other, and so isn't time."""
    size = len(inputs[main])
    later = {name: a[size // 2 :] if a.shape[:1] == (size,) else a for name, a in inputs.items()}
    whole, part = outputs_on(reference, inputs), outputs_on(reference, later)
    if not whole or not part:
        return False
    wanted, found = next(iter(whole.values())), next(iter(part.values()))
    if wanted.shape[:1] != (size,) or wanted[size // 2 :].shape != found.shape:
        return False
    return bool(np.allclose(wanted[size // 2 :], found, rtol=1e-3, atol=1e-4 * np.abs(wanted).max()))
