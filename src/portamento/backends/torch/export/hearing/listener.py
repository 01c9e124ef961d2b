"""Hears each operation of a run, and each time that a size or a value reaches Python."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from portamento.backends.paths import Kind, Path, PathStep, Site, ValueRead
from portamento.backends.torch.export.hearing.numbers import SymbolicLength, length, plain
from portamento.backends.torch.export.hearing.sketch import NeedsValues, Sketch
from portamento.backends.torch.export.places import is_the_models
from portamento.backends.torch.noise import name_of
from portamento.backends.torch.state import tensors_in, written_by

_TRUTHS = ("__bool__", "is_nonzero", "equal", "allclose", "__contains__")
_NUMBERS = ("item", "__int__", "__index__", "__float__", "tolist", "numpy", "__array__")
_SIZES = ("shape", "size", "numel", "nelement")
_COMPARISONS = {spelled for name in ("lt", "le", "gt", "ge", "eq", "ne") for spelled in (name, f"__{name}__")}
_FINITENESS = ("isnan", "isinf", "isfinite", "isposinf", "isneginf")
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
_MOST_CONSTANTS = 8


class CutShort(BaseException):
    """The run has made too many operations. No `except` in a model is meant for this."""


@dataclass(frozen=True)
class Origin:
    label: int
    """A hash of the operation that made a tensor, or of its name."""
    made_by: int | None = None
    inputs: frozenset[str] = frozenset()
    of_finiteness: bool = False


@dataclass
class HeardOperation:
    step: PathStep
    numbers: tuple[float, ...]
    lengths: tuple[float, ...]
    parents: list[int]
    writes: bool
    whole: bool


@dataclass(eq=False)
class OperationListener(TorchFunctionMode):
    most_operations: int
    sketch: Sketch | None
    answers: Mapping[Site, Any]
    """When sketching: what a tensor that has no values is said to hold."""
    forced: dict[Site, Any]
    """What is said the first time at each of these, whatever is true."""
    path: Path = field(default_factory=Path)
    operations: list[HeardOperation] = field(default_factory=list)
    origins: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    layers: list[str] = field(default_factory=lambda: [""])
    outermost: FrameType | None = None
    """The frame that calls the model. None once that has returned, since a length may outlive the run."""
    failure: BaseException | None = None
    """The last that an operation raised."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(function)
        attribute = name_of(function.__self__) if name == "__get__" else name
        if attribute in _SIZES:
            return self._sizes(function(*_plain(args), **_plain(kwargs)), args, kwargs)
        if name == "__len__":
            self.hear("number", len(args[0]), len(args[0]), None)
            return len(args[0])
        if self.sketch and attribute in ("device", "is_meta", "is_cpu"):
            return getattr(torch.empty(0), attribute)
        if name in _TRUTHS or name in _NUMBERS:
            return self._value(name, function, args, kwargs)
        if name in ("dim", "is_floating_point", "is_complex") or attribute in ("dtype", "device", "ndim"):
            return function(*args, **kwargs)
        return self._operation(attribute, function, args, kwargs)

    def origin(self, tensor: torch.Tensor) -> Origin:
        own: Origin = self.origins.get(tensor) or Origin(0)
        base: Origin | None = None if tensor._base is None else self.origins.get(tensor._base)
        # Something may have been written to what it is a view of.
        return Origin(own.label, own.made_by, own.inputs | base.inputs) if base and base.inputs - own.inputs else own

    def hear(self, kind: Kind, outcome: object, value: float | None, divisor: float | None, **about: Any) -> Any:
        if self.outermost is None:
            return outcome
        site, frame = self._site()
        if kind == "comparison" and outcome is not None:
            outcome = self.forced.pop(site, outcome)
        constants = _constants_in(frame) if frame and kind in ("number", "division") else ()
        constants = constants if divisor is None else (divisor, *constants)
        self.path.readings.append(ValueRead(kind, site, len(self.operations), outcome, value, constants, **about))
        return outcome

    def _site(self) -> tuple[Site, FrameType | None]:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self.outermost:
            if is_the_models(frame.f_code.co_filename):
                return Site(self.layers[-1], frame.f_code.co_filename, frame.f_lineno, frame.f_lasti), frame
            frame = frame.f_back
        return Site(self.layers[-1]), None

    def _sizes(self, found: Any, args: Any, kwargs: Any) -> Any:
        label = self.origin(args[0]).label
        if isinstance(found, int):
            return length(found, (label, *_plain(args[1:]), *kwargs.values()), self.hear)
        return torch.Size([length(size, (label, axis), self.hear) for axis, size in enumerate(found)])

    def _value(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        site, _ = self._site()
        tensors = tensors_in(args)
        if site in self.forced:
            outcome = self.forced.pop(site)
        elif self.sketch is None or all(map(self.sketch.has_values, tensors)):
            outcome = function(*args, **kwargs)
        elif site in self.answers and (name in _TRUTHS or isinstance(self.answers[site], (bool, float))):
            outcome = self.answers[site]
        else:
            raise NeedsValues
        origins = [self.origin(tensor) for tensor in tensors]
        kept = outcome.copy() if isinstance(outcome, np.ndarray) else outcome
        self.hear(
            "truth" if isinstance(outcome, bool) else "number",
            kept,
            outcome if type(outcome) in (int, float) else None,
            None,
            inputs=frozenset().union(*(origin.inputs for origin in origins)),
            of_finiteness=all(origin.of_finiteness for origin in origins),
        )
        return outcome

    def _operation(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        if len(self.operations) > self.most_operations:
            raise CutShort
        leaves = list(_leaves((args, kwargs)))
        args, kwargs = _plain(args), _plain(kwargs)
        written = written_by(name, args, kwargs)
        try:
            if self.sketch:
                result = self.sketch.call(name_of(function), function, args, kwargs, written)
            else:
                result = function(*args, **kwargs)
        except Exception as error:
            self.failure = None if name in ("_assert", "_assert_async") else error
            raise
        made = tensors_in(result)
        if made or written:
            self.record(name, leaves, made, written)
            self._count(name, args, made)
        if name in _COMPARISONS and made and len(args) == 2 and all(map(_is_one_number, args)) and not result.is_meta:
            inputs = self.origin(result).inputs
            self.hear("comparison", None, float(args[0]) - float(args[1]), None, inputs=inputs)
        return result

    def record(self, name: str, leaves: list[Any], made: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        read = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        origins = [self.origin(tensor) for tensor in read]
        wiring = (*(origin.label for origin in origins), *map(_wiring, leaves), *(tensor.ndim for tensor in made))
        numbers = [leaf for leaf in leaves if type(leaf) in (int, float) or isinstance(leaf, np.number)]
        # What NumPy made has no origin, and is as much a constant to a trace as a number is.
        numbers += [size for tensor in read if tensor not in self.origins for size in tensor.shape]
        numbers += [leaf.size for leaf in leaves if isinstance(leaf, np.ndarray)]
        step = PathStep(name, self._site()[0], hash(wiring))
        parents = [origin.made_by for origin in origins if origin.made_by is not None]
        whole = name == "__getitem__" and made[0].numel() == read[0].numel() and any(map(_is_bound, leaves))
        lengths = tuple(plain(leaf) for leaf in leaves if isinstance(leaf, SymbolicLength))
        comparable = tuple(number for number in numbers if not math.isnan(number))
        self.operations.append(HeardOperation(step, comparable, lengths, parents, bool(written), whole))

        shape_only = name.endswith("_like") or name.startswith("new_")
        if name.endswith("_as") or name == "to":  # the second tensor lends its shape or its dtype
            origins = origins[:1]
        inputs = frozenset().union(*(origin.inputs for origin in origins[int(shape_only) :]))
        finiteness = name in _FINITENESS or all(origin.of_finiteness for origin in origins if origin.inputs)
        for number, tensor in enumerate((*made, *written)):
            label = hash((name, step.site, number))
            about = finiteness and bool(inputs) and tensor.dtype == torch.bool
            self.origins[tensor] = Origin(label, len(self.operations) - 1, inputs, about)
        for base in (tensor._base for tensor in written if tensor._base is not None):
            old = self.origin(base)
            self.origins[base] = Origin(old.label, old.made_by, old.inputs | inputs)

    def _count(self, name: str, args: Any, made: list[torch.Tensor]) -> None:
        sizes = [tensor.numel() for tensor in made if tensor._base is None]
        if name in _ATTENTION and len(args) > 1:  # its scores, which an exported graph holds whole
            fused = name == _ATTENTION[0]
            sizes.append(math.prod(args[0].shape[:-1]) * (args[1].shape[-2] if fused else len(args[1]) * args[4]))
        self.path.values += sum(sizes)
        self.path.largest = max([self.path.largest, *sizes])


def _leaves(value: Any) -> Iterable[Any]:
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, slice):
        yield value
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def _plain(value: Any) -> Any:
    """Or torch's own Python would be heard too."""
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_plain(item) for item in value])
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    return plain(value)


def _wiring(leaf: Any) -> object:
    if isinstance(leaf, SymbolicLength):
        return leaf.formula
    if isinstance(leaf, torch.Tensor):
        return "tensor"
    return leaf if isinstance(leaf, (bool, str, torch.dtype)) else type(leaf).__name__


def _is_bound(leaf: Any) -> bool:
    """A slice such as `:3000` or `-3000:`."""
    return isinstance(leaf, slice) and any(type(end) is int and abs(end) > 1 for end in (leaf.start, leaf.stop))


def _is_one_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_meta and not value.is_complex()
    return isinstance(value, (int, float))


def _constants_in(frame: FrameType) -> tuple[float, ...]:
    """Those that its function spells out, or names as a global or as an attribute of its own layer."""
    code = frame.f_code
    attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
    named: list[Any] = [scope.get(name) for name in code.co_names for scope in (frame.f_globals, attributes)]
    spelled = [item for one in code.co_consts for item in (one if isinstance(one, (tuple, frozenset)) else (one,))]
    found = {one for one in (*spelled, *named) if type(one) in (int, float) and 2 <= one < math.inf}
    return tuple(sorted(found)[-_MOST_CONSTANTS:])
