"""Functions of one value at a time. Arguments have the names that MIL gives them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portamento.tensors import Array

_BLOCK = 32 * 1024  # values that stay in the core's cache through a polynomial's passes
# erf(x / sqrt 2) is tanh(x * P(x * x)) to 5e-8, by a minimax fit. NumPy has no erf, and SciPy's is not vectorised.
_GELU = {
    "EXACT": (
        0.7978853076,
        0.03633206483,
        -3.174145362e-05,
        -5.560396013e-05,
        4.012602575e-06,
        -1.357305665e-07,
        1.846665438e-09,
    ),
    "TANH_APPROXIMATION": ((2 / np.pi) ** 0.5, 0.044715 * (2 / np.pi) ** 0.5),
    "SIGMOID_APPROXIMATION": (1.702 / 2, 0.0),
}


def _odd_tanh(x: Array, coefficients: tuple[float, ...], out: Array | None = None) -> Array:
    square = x * x
    total = np.multiply(square, coefficients[-1], out=out)
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= square
    total += coefficients[0]
    total *= x
    return np.asarray(np.tanh(total, out=out))


def gelu(x: Array, mode: str = "EXACT") -> Array:
    result = np.empty_like(x)
    flags, access = ("external_loop", "buffered", "zerosize_ok"), (["readonly"], ["writeonly"])
    with np.nditer((x, result), flags, access, buffersize=_BLOCK) as blocks:  # type: ignore[arg-type]
        for given, found in blocks:
            _odd_tanh(given, _GELU[mode], found)
            found += 1
            found *= given
            found *= 0.5
    return result


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def softmax(x: Array, axis: int = -1) -> Array:
    result = x - x.max(axis, keepdims=True)
    np.exp(result, out=result)
    result /= result.sum(axis, keepdims=True)
    return np.asarray(result)


def _along(values: Any, axis: int | None, rank: int) -> Array:
    """One value, or one for each index of `axis`."""
    return np.reshape(values, [-1 if axis is not None and n == axis % rank else 1 for n in range(rank)])


def softplus_parametric(x: Array, alpha: Array, beta: Array) -> Array:
    return np.asarray(_along(alpha, 1, x.ndim) * np.logaddexp(_along(beta, 1, x.ndim) * x, 0))


def quantize(input: Array, scale: Array, output_dtype: str, zero_point: Any = 0, axis: int | None = None) -> Array:
    grid = np.iinfo(output_dtype)
    codes = np.rint(input / _along(scale, axis, input.ndim)) + _along(zero_point, axis, input.ndim)
    return np.asarray(np.clip(codes, grid.min, grid.max))


def dequantize(input: Array, scale: Array, zero_point: Any = 0, axis: int | None = None) -> Array:
    steps = input.astype(scale.dtype) - _along(zero_point, axis, input.ndim)
    return np.asarray(steps * _along(scale, axis, input.ndim))


def _of_x(function: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda x: function(x)


def _of_both(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda x, y: function(x, y)


_UNARY = "abs ceil cos cosh exp exp2 floor logical_not sign sin sinh sqrt square tan tanh"
_BINARY = (
    "add equal greater greater_equal less less_equal logical_and logical_or logical_xor maximum minimum mod not_equal"
)
_RENAMED = {"sub": "subtract", "mul": "multiply", "real_div": "divide", "floor_div": "floor_divide", "pow": "power"}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _of_x(getattr(np, name)) for name in _UNARY.split()},
    **{name: _of_both(getattr(np, _RENAMED.get(name, name))) for name in (*_BINARY.split(), *_RENAMED)},
    **{f"a{name}": _of_x(getattr(np, f"arc{name}")) for name in ("cos", "sin", "tan", "tanh")},
    "cast": lambda x, dtype: x,  # every result is cast to its declared type anyway
    "clamped_relu": lambda x, alpha, beta: np.minimum(np.where(x >= 0, x, alpha * x), beta),
    "clip": lambda x, alpha, beta: np.clip(x, alpha, beta),
    "dequantize": dequantize,
    "einsum": lambda values, equation: np.einsum(equation, *values, optimize=True),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "erf": lambda x: _odd_tanh(x * 2**0.5, _GELU["EXACT"]),
    "gelu": gelu,
    "identity": lambda x: x,
    "inverse": lambda x, epsilon=1e-4: 1 / (x + epsilon),
    "leaky_relu": lambda x, alpha: np.where(x >= 0, x, alpha * x),
    "linear_activation": lambda x, alpha, beta=0.0: alpha * x + beta,
    "log": lambda x, epsilon=1e-45: np.log(x + epsilon),
    "prelu": lambda x, alpha: np.where(x >= 0, x, alpha.reshape(-1, *[1] * (x.ndim - 2)) * x),
    "quantize": quantize,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "round": _of_x(np.rint),
    "rsqrt": lambda x, epsilon=1e-12: 1 / np.sqrt(x + epsilon),
    "scaled_tanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "select": lambda cond, a, b: np.where(cond, a, b),
    "sigmoid": sigmoid,
    "sigmoid_hard": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "silu": lambda x: x * sigmoid(x),
    "softmax": softmax,
    "softplus": lambda x: np.logaddexp(x, 0),
    "softplus_parametric": softplus_parametric,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "threshold": lambda x, alpha: np.maximum(x, alpha),
    "thresholded_relu": lambda x, alpha: np.where(x >= alpha, x, 0),
}
