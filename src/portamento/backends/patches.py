"""Change what libraries do for the length of one call of a model."""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import numpy as np

from portamento.backends.structure import library_of
from portamento.model import CannotRun

SEED = 0
_FRAMEWORKS = ("builtins", "torch", "jax", "flax", "paddle")


def other_noise() -> CannotRun:
    return CannotRun("it draws random numbers of a kind that can't be made the same in float64")


def sources_of(modules: Iterable[Any]) -> list[Any]:
    """The Python modules that define these layers, where a function may have been imported under any name."""
    kinds = {kind for module in modules for kind in type(module).__mro__ if library_of(kind) not in _FRAMEWORKS}
    return [sys.modules[name] for name in {kind.__module__ for kind in kinds} if name in sys.modules]


@contextmanager
def patched(owner: Any, replacements: Mapping[str, Any], importers: Iterable[Any] = ()) -> Iterator[None]:
    """Replace attributes of a module or class, and whatever names the importers have for the same objects."""
    by_identity = {id(getattr(owner, name)): new for name, new in replacements.items()}
    changes = [(owner, name, new) for name, new in replacements.items()]
    for importer in importers:
        changes += [
            (importer, name, by_identity[id(old)]) for name, old in vars(importer).items() if id(old) in by_identity
        ]
    with ExitStack() as undo:
        for holder, name, new in changes:
            if name in vars(holder):
                undo.callback(setattr, holder, name, vars(holder)[name])
            else:
                undo.callback(delattr, holder, name)
            setattr(holder, name, new)
        yield


@contextmanager
def seeded_python() -> Iterator[None]:
    """NumPy and `random` give every call the same numbers, and afterwards go on from where they were."""
    make_generator = np.random.default_rng
    seeds = count(SEED)

    def default_rng(seed: Any = None) -> np.random.Generator:
        return make_generator(next(seeds) if seed is None else seed)

    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(patched(np.random, {"default_rng": default_rng}))
        random.seed(SEED)
        np.random.seed(SEED)
        yield


def float32_limits(finfo: Any, float32: Any) -> Any:
    """A `finfo` that answers for float64 as for float32.

    A floor such as `clamp(min=finfo(x.dtype).eps)` is part of the model. If it moved, the move would pass for noise.
    """

    def limits(*dtype: Any) -> Any:
        found = finfo(*dtype)
        return finfo(float32) if found.bits == 64 else found

    return limits
