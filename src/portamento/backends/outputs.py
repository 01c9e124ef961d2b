"""Everything that a live model returns, whatever its type, under flat names."""

import dataclasses
import enum
import numbers
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from portamento.backends.structure import attributes, library_of
from portamento.model import CannotRun
from portamento.tensors import Array

_LIBRARIES = ("transformers", "diffusers")
_FRAMEWORKS = ("torch", "jax", "flax", "paddle")
_LOSS = re.compile(r"(^|_)loss(es)?($|_)")
_AUXILIARY = re.compile(
    r"past_key_values|cache|(hidden_states|attentions|encoder_last_hidden_state|extract_features|(^|_)mask)$"
)
_DEEPEST_OBJECT = 6
_MOST_YIELDED = 100_000


class Outputs:
    """One result, taken apart. `values` holds the framework's tensors and NumPy arrays, the main one first."""

    def __init__(self, result: Any, as_tensor: Callable[[Any], Any], is_module: Callable[[Any], bool]) -> None:
        """`as_tensor` gives None for what isn't one of the framework's tensors."""
        self.values: dict[str, Any] = {}
        self.listed: set[str] = set()
        self.auxiliary: set[str] = set()
        self._as_tensor, self._is_module = as_tensor, is_module
        self._open: set[int] = set()
        self._visit(result, "", depth=0, arrays_only=False)

    def _add(self, name: str, value: Any) -> str:
        name = name or "output"
        while name in self.values:  # as the keys 1 and "1" would be
            name += "'"
        self.values[name] = value
        return name

    def _visit(self, value: Any, name: str, depth: int, arrays_only: bool) -> None:
        """`depth` counts the plain objects around the value."""
        if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
            value = value.tolist()
        if isinstance(value, enum.Enum):
            value = value.value
        if isinstance(value, (np.ndarray, np.number, np.bool_)):
            self._add(name, np.array(value))
        elif (tensor := self._as_tensor(value)) is not None:
            self._add(name, tensor)
        elif isinstance(value, (numbers.Number, str, bytes, bytearray)):
            if not arrays_only:
                self._add(name, _array(value))
        elif _is_flat_list(value):
            if not arrays_only:
                self.listed.add(self._add(name, _array(list(value))))
        elif id(value) not in self._open and not self._is_module(value):
            self._open.add(id(value))
            self._look_inside(value, f"{name}." if name else "", depth, arrays_only)
            self._open.remove(id(value))

    def _look_inside(self, value: Any, prefix: str, depth: int, arrays_only: bool) -> None:
        if _is_library_output(value):
            self._take_fields(value, prefix, depth)
        elif (members := _members(value)) is not None:
            for key, member in members:
                self._visit(member, f"{prefix}{key}", depth, arrays_only)
        elif depth < _DEEPEST_OBJECT and not isinstance(value, (type, ModuleType, FunctionType, MethodType)):
            # The flags and counters in a library's object, or under a private name, are its bookkeeping.
            internal = arrays_only or _is_from(value, (*_LIBRARIES, *_FRAMEWORKS))
            for key, member in attributes(value).items():
                self._visit(member, f"{prefix}{key}", depth + 1, internal or key.startswith("_"))

    def _take_fields(self, output: Mapping[str, Any], prefix: str, depth: int) -> None:
        fields = [key for key, member in output.items() if member is not None]
        main = next((key for key in fields if not _LOSS.search(key)), next(iter(fields), None))
        for key in sorted(fields, key=lambda key: key != main):
            before = set(self.values)
            self._visit(output[key], f"{prefix}{key}", depth, arrays_only=False)
            if key != main and (_LOSS.search(key) or _AUXILIARY.search(key)):
                self.auxiliary |= self.values.keys() - before


def _is_from(value: Any, libraries: tuple[str, ...]) -> bool:
    return any(library_of(kind) in libraries for kind in type(value).__mro__)


def _is_library_output(value: Any) -> bool:
    bases = [kind.__name__ for kind in type(value).__mro__ if library_of(kind) in _LIBRARIES]
    return "ModelOutput" in bases or "BaseOutput" in bases


def _is_flat_list(value: Any) -> bool:
    """A tuple's members are outputs of their own, unless it is a tensor's shape."""
    listlike = isinstance(value, (list, range, deque)) or (isinstance(value, tuple) and type(value).__name__ == "Size")
    return listlike and all(isinstance(item, (numbers.Number, np.bool_)) for item in value)


def _array(value: Any) -> Array:
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, (bytes, bytearray)):
        return np.array(list(value), np.uint8)
    if value == []:
        return np.zeros(0, np.int64)
    values = np.array(value)
    return values.astype(np.float64) if values.dtype.kind == "O" else values  # fractions, and ints past 64 bits


def _members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """None if it is no container."""
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, (tuple, list, deque)):
        return enumerate(value)
    if isinstance(value, (set, frozenset)):
        return enumerate(sorted(value, key=repr))
    if isinstance(value, GeneratorType):
        chunks = list(islice(value, _MOST_YIELDED + 1))
        if len(chunks) > _MOST_YIELDED:
            raise CannotRun(f"it yields more than {_MOST_YIELDED:,} values")
        return enumerate(chunks)
    return None
