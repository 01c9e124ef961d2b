"""A complex value as two real ones, and its arithmetic. Arguments have torch's names, since callers may use them."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class ComplexPair:
    """Two real tensors of one shape, or two Python numbers."""

    real: Any
    imag: Any

    def map(self, function: Callable[[Any], Any]) -> "ComplexPair":
        return ComplexPair(function(self.real), function(self.imag))


def each(value: Any, function: Callable[[Any], Any]) -> Any:
    """Of a pair or of a real tensor."""
    return value.map(function) if isinstance(value, ComplexPair) else function(value)


def real_part(value: Any) -> Any:
    return value.real if isinstance(value, ComplexPair) else value


def as_pair(value: Any) -> ComplexPair:
    if isinstance(value, ComplexPair):
        return value
    if torch.is_tensor(value):
        return ComplexPair(value, torch.zeros_like(value))
    return ComplexPair(value, 0.0)


def from_parts(real: torch.Tensor, imag: torch.Tensor) -> ComplexPair:
    # Copies, so that a change in place to the result leaves the arguments alone.
    return ComplexPair(*torch.broadcast_tensors(real, imag)).map(torch.clone)


def polar(abs: Any, angle: torch.Tensor) -> ComplexPair:
    return ComplexPair(abs * torch.cos(angle), abs * torch.sin(angle))


def add(input: Any, other: Any, *, alpha: Any = 1) -> ComplexPair:
    left = as_pair(input)
    right = as_pair(other if alpha == 1 else multiply(other, alpha))
    return ComplexPair(left.real + right.real, left.imag + right.imag)


def subtract(input: Any, other: Any, *, alpha: Any = 1) -> ComplexPair:
    left = as_pair(input)
    right = as_pair(other if alpha == 1 else multiply(other, alpha))
    return ComplexPair(left.real - right.real, left.imag - right.imag)


def product(function: Callable[..., Any], operands: Sequence[Any]) -> ComplexPair:
    """Of a function that is linear in each operand: one term for each choice of their parts."""
    choices = [[(x.real, 0), (x.imag, 1)] if isinstance(x, ComplexPair) else [(x, 0)] for x in operands]
    sums: dict[int, Any] = {}
    for choice in itertools.product(*choices):
        term = function(*(part for part, _ in choice))
        negative, imaginary = divmod(sum(power for _, power in choice) % 4, 2)
        if imaginary not in sums:
            sums[imaginary] = -term if negative else term
        else:
            sums[imaginary] = sums[imaginary] - term if negative else sums[imaginary] + term
    return ComplexPair(sums[0], sums[1]) if 1 in sums else as_pair(sums[0])


def multiply(input: Any, other: Any) -> ComplexPair:
    return product(lambda left, right: left * right, (input, other))


def divide(input: Any, other: Any) -> ComplexPair:
    if not isinstance(other, ComplexPair):
        return input.map(lambda part: part / other)
    return multiply(input, reciprocal(other))


def reciprocal(input: ComplexPair) -> ComplexPair:
    # Scaled first: the square of a small divisor would round to 0.
    scale = abs(input.real) + abs(input.imag)
    unit = input.map(lambda part: part / scale)
    divisor = _power(unit) * scale
    return ComplexPair(unit.real / divisor, -unit.imag / divisor)


def conjugate(input: ComplexPair) -> ComplexPair:
    return ComplexPair(input.real.clone(), -input.imag)


def _power(input: ComplexPair) -> Any:
    return input.real * input.real + input.imag * input.imag


def magnitude(input: ComplexPair) -> torch.Tensor:
    return torch.sqrt(_power(input))


def hypot(input: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return magnitude(ComplexPair(input, other))


def angle(input: ComplexPair) -> torch.Tensor:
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


def sign(input: ComplexPair) -> ComplexPair:
    return divide(input, one_for_zero(magnitude(input)))


def exp(input: ComplexPair) -> ComplexPair:
    return polar(torch.exp(input.real), input.imag)


def log(input: ComplexPair) -> ComplexPair:
    return ComplexPair(torch.log(magnitude(input)), angle(input))


def power(input: Any, exponent: Any) -> ComplexPair:
    if not isinstance(exponent, (int, float)):
        return NotImplemented
    if exponent == 2:
        return multiply(input, input)
    return polar(magnitude(input) ** exponent, angle(input) * exponent)
