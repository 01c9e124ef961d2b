"""The encoder's position table, which mlx-whisper works out for itself unless its weights have one."""

import numpy as np

from portamento.tensors import Array, Rounded, Shape, Tensor
from portamento.tensors.dtypes import DTYPES, FLOAT16, FLOAT32, DType, ulp
from portamento.tensors.tensor import Bounds

TABLE = "encoder._positional_embedding"
"""The underscore hides it from MLX's list of parameters, and so from converters. Loading sets it all the same."""

_LONGEST_PERIOD = 10_000


def _angles(shape: Shape) -> tuple[Array, Array]:
    """Of shape (positions, width / 2); and how far each may be off where it is worked out in float32."""
    positions, channels = shape[0], shape[1] // 2
    exponents = np.linspace(0, -np.log(_LONGEST_PERIOD), channels)
    angles = np.arange(positions)[:, None] * np.exp(exponents)
    # An exponent's rounding becomes a share of its rate.
    return angles, ulp(FLOAT32) * (1 + angles * (2 + 2 * np.abs(exponents)))


def _sinusoids(angles: Array) -> Array:
    return np.hstack([np.sin(angles), np.cos(angles)])


def _bounds(shape: Shape) -> Bounds:
    """From each sinusoid to its own roundings, and no further. Training leaves those at once, near zero above all."""
    angles, error = _angles(shape)
    exact, error = _sinusoids(angles), np.hstack([error, error])
    bfloat16 = DTYPES["bfloat16"]

    def roundings(values: Array) -> list[Array]:
        single = values.astype(FLOAT32)
        half = single.astype(FLOAT16).astype(FLOAT32)
        return [single, half, single.astype(bfloat16).astype(FLOAT32), half.astype(bfloat16).astype(FLOAT32)]

    return np.minimum.reduce(roundings(exact - error)), np.maximum.reduce(roundings(exact + error))


def recomputed(shape: Shape, dtype: DType) -> Rounded:
    """The table of a model that computes in `dtype`. It stands for the sinusoids, rounded in any usual way."""

    def values() -> Array:
        return _sinusoids(_angles(shape)[0]).astype(dtype).astype(FLOAT32)

    scheme = f"{dtype} with recomputed positions"
    return Rounded(shape, FLOAT32, values, scheme, lambda: _bounds(shape), knows_its_groups=True)


def training_of(table: Tensor) -> float:
    """The most by which a table is off the sinusoids. 0 if rounding is all that parts them."""
    values = table.read().astype(FLOAT32)
    low, high = _bounds(table.shape)
    if ((low <= values) & (values <= high)).all():
        return 0.0
    return float(np.abs(values - _sinusoids(_angles(table.shape)[0])).max())
