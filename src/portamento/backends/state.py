"""Undo whatever a run does to the Python objects that a model is made of."""

import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from operator import is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from portamento.backends.structure import attributes, library_of, slots

_DEEPEST = 8
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = frozenset({dict, OrderedDict, list, set})
# A model may hold one of these, but what is in them belongs to the whole process.
_SHARED = frozenset({"logging", "threading", "queue", "concurrent", "multiprocessing", "asyncio", "weakref", "_io"})
# Their classes keep nothing of a run.
_LIBRARIES = frozenset({"builtins", "abc", "typing", "torch", "flax", "paddle", "transformers", "diffusers"})


class Snapshot:
    """Notes what attributes, lists, dicts, arrays and generators hold, and has `undo` put that back in place.

    `stand_in` gives the tensor that a run gets in place of one of the model's, and None for what is no tensor.
    """

    def __init__(self, undo: ExitStack, stand_in: Callable[[Any], Any]) -> None:
        self._undo, self._stand_in = undo, stand_in
        self._seen: dict[int, tuple[Any, Any]] = {}  # the value is kept, so that its id isn't used again
        # Most of a module's attributes are tables of hooks with nothing in them.
        self._empty: list[Any] = []
        undo.callback(_clear_all, self._empty)

    def keep_modules(self, modules: Iterable[Any]) -> None:
        """Each to the full depth, however deep it lies in the model, and their classes too."""
        roots = {id(module): module for module in modules}
        self._seen |= {key: (module, module) for key, module in roots.items()}
        for module in roots.values():
            self._keep_object(module, 0)
        for kind in {kind for module in roots.values() for kind in type(module).__mro__}:
            if library_of(kind) not in _LIBRARIES:
                self._keep_named(partial(_class_attributes, kind), partial(setattr, kind), partial(delattr, kind), 0)

    def keep(self, value: Any, depth: int = 0) -> Any:
        """What the run should see in its place: itself, unless it is a tensor or a tuple that holds one."""
        if type(value) in _IMMUTABLE:
            return value
        if type(value) in _CONTAINERS and not value:
            self._empty.append(value)
            return value
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if (tensor := self._stand_in(value)) is not None:
            self._seen[id(value)] = value, tensor
            return tensor
        opaque = isinstance(value, (type, ModuleType, FunctionType, MethodType)) or library_of(type(value)) in _SHARED
        if opaque or depth > _DEEPEST:
            return value
        self._seen[id(value)] = value, value
        if isinstance(value, tuple):
            items = [self.keep(item, depth + 1) for item in value]
            if not _same(items, value):
                self._seen[id(value)] = value, getattr(value, "_make", type(value))(items)
        elif not self._keep_numbers(value):
            self._keep_contents(value, depth)
            self._keep_object(value, depth)
        return self._seen[id(value)][1]

    def _keep_numbers(self, value: Any) -> bool:
        """Whether it is an array or a random generator."""
        if isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._undo.callback(np.copyto, value, value.copy())
        elif isinstance(value, np.random.Generator):
            self._undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) is random.Random:
            self._undo.callback(value.setstate, value.getstate())
        elif type(value).__name__ in ("RandomState", "Generator") and hasattr(value, "get_state"):
            self._undo.callback(value.set_state, value.get_state())
        else:
            return False
        return True

    def _keep_contents(self, value: Any, depth: int) -> None:
        if isinstance(value, dict):
            self._keep_dict(value, depth)
        elif isinstance(value, (list, deque, set, bytearray)):
            saved = list(value)
            self._undo.callback(_refill, value, saved)
            _refill(value, [self.keep(item, depth + 1) for item in saved])

    def _keep_dict(self, mapping: dict[Any, Any], depth: int) -> None:
        saved = dict(mapping.items())
        self._undo.callback(_refill_dict, mapping, saved)
        if saved:
            _refill_dict(mapping, {key: self.keep(item, depth + 1) for key, item in saved.items()})

    def _keep_object(self, value: Any, depth: int) -> None:
        if type(value) in _CONTAINERS:
            return
        if slots(type(value)):
            write, delete = partial(object.__setattr__, value), partial(object.__delattr__, value)
            self._keep_named(partial(attributes, value), write, delete, depth)
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._keep_dict(vars(value), depth)

    def _keep_named(
        self,
        read: Callable[[], Mapping[str, Any]],
        write: Callable[[str, Any], None],
        delete: Callable[[str], None],
        depth: int,
    ) -> None:
        def become(wanted: Mapping[str, Any]) -> None:
            held = read()
            for name in held.keys() - wanted.keys():
                delete(name)
            for name, item in wanted.items():
                if name not in held or held[name] is not item:
                    write(name, item)

        saved = read()
        self._undo.callback(become, saved)
        become({name: self.keep(item, depth + 1) for name, item in saved.items()})


def _class_attributes(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if not name.startswith("__")}


def _clear_all(containers: list[Any]) -> None:
    for container in containers:
        container.clear()


def _same(left: Any, right: Any) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


def _refill(container: Any, items: list[Any]) -> None:
    if not _same(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    if _same(mapping, items) and _same(mapping.values(), items.values()):
        return
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict  # a subclass may refuse to be written to
    for key in mapping.keys() - items.keys():
        base.__delitem__(mapping, key)
    if list(mapping) != list(items):
        base.clear(mapping)
    for key, item in items.items():
        base.__setitem__(mapping, key, item)
