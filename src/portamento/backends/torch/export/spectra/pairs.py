"""A complex value as two real ones, and its arithmetic. Arguments have torch's names, since callers may use them."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Pair:
    """Two real tensors of one shape, or two Python numbers."""

    real: Any
    imag: Any

    def map(self, function: Callable[[Any], Any]) -> "Pair":
        return Pair(function(self.real), function(self.imag))


def each(value: Any, function: Callable[[Any], Any]) -> Any:
    """Of a pair or of a real tensor."""
    return value.map(function) if isinstance(value, Pair) else function(value)


def real_part(value: Any) -> Any:
    return value.real if isinstance(value, Pair) else value


def as_pair(value: Any) -> Pair:
    if isinstance(value, Pair):
        return value
    if torch.is_tensor(value):
        return Pair(value, torch.zeros_like(value))
    return Pair(value, 0.0)


def from_parts(real: torch.Tensor, imag: torch.Tensor) -> Pair:
    # Copies, so that a change in place to the result leaves the arguments alone.
    return Pair(*torch.broadcast_tensors(real, imag)).map(torch.clone)


def polar(abs: Any, angle: torch.Tensor) -> Pair:
    return Pair(abs * torch.cos(angle), abs * torch.sin(angle))


def add(input: Any, other: Any, *, alpha: Any = 1) -> Pair:
    left = as_pair(input)
    right = as_pair(other if alpha == 1 else multiply(other, alpha))
    return Pair(left.real + right.real, left.imag + right.imag)


def subtract(input: Any, other: Any, *, alpha: Any = 1) -> Pair:
    left = as_pair(input)
    right = as_pair(other if alpha == 1 else multiply(other, alpha))
    return Pair(left.real - right.real, left.imag - right.imag)


def product(function: Callable[..., Any], operands: Sequence[Any]) -> Pair:
    """Of a function that is linear in each operand: one term for each choice of their parts."""
    choices = [[(x.real, 0), (x.imag, 1)] if isinstance(x, Pair) else [(x, 0)] for x in operands]
    sums: dict[int, Any] = {}
    for choice in itertools.product(*choices):
        term = function(*(part for part, _ in choice))
        negative, imaginary = divmod(sum(power for _, power in choice) % 4, 2)
        if imaginary not in sums:
            sums[imaginary] = -term if negative else term
        else:
            sums[imaginary] = sums[imaginary] - term if negative else sums[imaginary] + term
    return Pair(sums[0], sums[1]) if 1 in sums else as_pair(sums[0])


def multiply(input: Any, other: Any) -> Pair:
    return product(lambda left, right: left * right, (input, other))


def divide(input: Any, other: Any) -> Pair:
    if not isinstance(other, Pair):
        return input.map(lambda part: part / other)
    return multiply(input, reciprocal(other))


def reciprocal(input: Pair) -> Pair:
    # Scaled first: the square of a small divisor would round to 0.
    scale = abs(input.real) + abs(input.imag)
    unit = input.map(lambda part: part / scale)
    divisor = _power(unit) * scale
    return Pair(unit.real / divisor, -unit.imag / divisor)


def conjugate(input: Pair) -> Pair:
    return Pair(input.real.clone(), -input.imag)


def _power(input: Pair) -> Any:
    return input.real * input.real + input.imag * input.imag


def magnitude(input: Pair) -> torch.Tensor:
    return torch.sqrt(_power(input))


def hypot(input: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return magnitude(Pair(input, other))


def angle(input: Pair) -> torch.Tensor:
    return atan2(input.imag, input.real)


def atan2(input: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Right on the axes and at the origin, where the converters' own give NaN or the wrong half turn."""
    rise = input.abs()
    run = other.abs()
    turn = torch.atan(torch.minimum(rise, run) / one_for_zero(torch.maximum(rise, run)))
    turn = torch.where(rise > run, math.pi / 2 - turn, turn)
    turn = torch.where(_has_minus_sign(other), math.pi - turn, turn)
    return torch.where(_has_minus_sign(input), -turn, turn)


def _has_minus_sign(values: torch.Tensor) -> torch.Tensor:
    """Only a division tells -0 from 0."""
    return torch.reciprocal(values) < 0


def one_for_zero(divisor: torch.Tensor) -> torch.Tensor:
    return torch.where(divisor > 0, divisor, torch.ones_like(divisor))


def sign(input: Pair) -> Pair:
    return divide(input, one_for_zero(magnitude(input)))


def exp(input: Pair) -> Pair:
    return polar(torch.exp(input.real), input.imag)


def log(input: Pair) -> Pair:
    return Pair(torch.log(magnitude(input)), angle(input))


def power(input: Any, exponent: Any) -> Pair:
    if not isinstance(exponent, (int, float)):
        return NotImplemented
    if exponent == 2:
        return multiply(input, input)
    return polar(magnitude(input) ** exponent, angle(input) * exponent)
