"""Find what a torch model uses that doesn't depend on its inputs' values, and so may be stored by an exporter."""

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from portamento.backends.torch.noise import is_random, name_of
from portamento.backends.torch.state import memory_of, tensors_in, written_by
from portamento.backends.tree import scalar
from portamento.tensors import Array, Held, Tensors

MEMORY_BYTES = 512 * 2**20
_MOST_SCALARS = 4096

# These take only a shape, a dtype or a device: from their first argument, and from their second.
_SHAPED_LIKE = {
    *(f"{fill}_like" for fill in ("zeros", "ones", "full", "empty")),
    *(f"new_{fill}" for fill in ("zeros", "ones", "full", "empty", "tensor")),
}
_SHAPED_AS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "pow", "rpow", "clamp", "clip", "masked_fill"}


@dataclass
class _Found:
    name: str
    values: Array
    final: bool
    """It meets the inputs, so an exporter that folds all it can has to store it."""


class ConstantFinder(TorchFunctionMode):
    """Follows the inputs' values through a call, by the memory that they reach."""

    def __init__(
        self, inputs: Iterable[torch.Tensor], weights: Iterable[torch.Tensor], read: Callable[[torch.Tensor], Array]
    ) -> None:
        super().__init__()
        self._read = read
        self._reached = WeakIdKeyDictionary({memory_of(tensor): True for tensor in inputs})
        self._weights = WeakIdKeyDictionary({memory_of(tensor): tensor.numel() for tensor in weights})
        self._made = WeakIdKeyDictionary()
        self._left_as_numbers: set[float] = set()
        self._left_as_arrays = False
        self._tensors: dict[bytes, _Found] = {}
        self._scalars: dict[float, str] = {}
        self._calls = 0
        self._bytes = 0

    def found(self) -> Tensors:
        tensors: Tensors = {one.name: Held(one.values) for one in self._tensors.values()}
        return tensors | {name: scalar(value) for value, name in self._scalars.items()}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        operands = [*args, *kwargs.values()]
        read = _whose_values_count(name, operands)
        varies = is_random(name) or any(map(self._varies, read))
        targets = written_by(name, args, kwargs)
        before = [(tensor, tensor.clone()) for tensor in targets if varies and not self._varies(tensor)]
        result = function(*args, **kwargs)
        made = [*tensors_in(result), *targets]
        if varies and name in ("item", "__float__", "tolist", "numpy", "__array__"):
            self._note_leaving(result)
        if made and name != "__get__":
            self._calls += 1
            self._note_numbers(name, operands)
            # An in-place operation has overwritten its first operand.
            used = [
                next((old for target, old in before if target is one), one) for one in read if not self._varies(one)
            ]
            for place, tensor in enumerate(used):
                self._note_tensor(f"{name.strip('_')} {self._calls}, operand {place}", tensor, varies)
        for tensor in made:
            (self._reached if varies else self._made)[memory_of(tensor)] = True
        return result

    def _varies(self, tensor: torch.Tensor) -> bool:
        memory = memory_of(tensor)
        # Once values have left for NumPy, a tensor that comes from nowhere may be made of them.
        stranger = self._left_as_arrays and memory not in self._made and memory not in self._weights
        return stranger or memory in self._reached

    def _note_leaving(self, result: Any) -> None:
        if isinstance(result, (int, float)):
            self._left_as_numbers.add(result)
        else:
            self._left_as_arrays = True

    def _note_numbers(self, name: str, operands: list[Any]) -> None:
        kinds = (float, int) if name.strip("_") in _ARITHMETIC else (float,)
        numbers = [float(value) for value in operands if isinstance(value, kinds) and not isinstance(value, bool)]
        if name == "scaled_dot_product_attention":
            # Its scale may be left to it, and exporters give half of that to the queries and half to the keys.
            scales = [operands[0].shape[-1] ** -0.5, *(number for number in numbers if number > 0)]
            numbers += [*scales, *map(math.sqrt, scales)]
        for place, number in enumerate(numbers):
            if len(self._scalars) < _MOST_SCALARS and number not in self._left_as_numbers and not math.isnan(number):
                self._scalars.setdefault(number, f"{name.strip('_')} {self._calls}, number {place}")

    def _note_tensor(self, name: str, tensor: torch.Tensor, final: bool) -> None:
        if not tensor.is_floating_point() or tensor.layout != torch.strided or not 0 < tensor.nbytes <= MEMORY_BYTES:
            return
        if self._weights.get(memory_of(tensor)) == tensor.numel():  # a slice of a weight is no plain weight
            return
        with torch._C.DisableTorchFunction():
            values = self._read(tensor)
        key = hashlib.blake2b(values.tobytes(), digest_size=16).digest() + str(values.shape).encode()
        if key in self._tensors:
            self._tensors[key].final |= final
            return
        self._tensors[key] = _Found(name, values, final)
        self._bytes += values.nbytes
        while self._bytes > MEMORY_BYTES:
            least_needed = max(self._tensors, key=self._dispensable)
            self._bytes -= self._tensors.pop(least_needed).values.nbytes

    def _dispensable(self, key: bytes) -> tuple[bool, int]:
        return not self._tensors[key].final, self._tensors[key].values.nbytes


def _whose_values_count(name: str, operands: list[Any]) -> list[torch.Tensor]:
    if name in _SHAPED_LIKE:
        return tensors_in(operands[1:])
    return tensors_in(operands[:1] if name in _SHAPED_AS else operands)
