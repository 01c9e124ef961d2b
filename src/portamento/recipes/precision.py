"""--dtype: round the learned weights, and leave integers and signal constants as they are."""

import re
from collections.abc import Mapping

import numpy as np

from portamento.errors import PortamentoError, some
from portamento.recipes.ledger import Plan
from portamento.tensors import Tensor, ops
from portamento.tensors.dtypes import DTYPES, FLOAT16, FLOAT64, DType, is_float

_ROUNDED_TO_ZERO = 2.0**-25  # half of the least float16
_NAMES = {"float32": ("fp32", "f32"), "float16": ("fp16", "f16", "half"), "bfloat16": ("bf16",)}
# These are worked out from formulas or from corpus statistics, not learned, and rounding them detunes the signal.
_CONSTANT = re.compile(
    r"""(.*\.)?(
        fb | fbanks? | (mel_?)?filter_?banks? | mel_(filters?|basis|fb|banks?|\d+) | melmat | filters | dct_mat
      | (\w+_)?window(_fn)? | (forward|inverse|fourier|stft|dft)_basis(_buffer)? | w(sin|cos)
      | (\w+_)?inv_freq | freqs(_cis|_cos|_sin)? | (cos|sin)_cached? | pe
      | \w*cmvn\w*(\.(mean|i?std|var|scale|shift|bias|weight|\w+_stat))?
      | \w*resampl\w*\.kernel | (upsample|downsample|lowpass)\.filter
    )""",
    re.VERBOSE | re.IGNORECASE,
)
# CMVN under other names: ESPnet's normalize.mean, SpeechBrain's glob_std, a vocoder's mel_mean.
_STATISTIC = re.compile(
    r"(.*\.)?(?!running_|moving_)([a-z0-9]\w*_)?(means?|i?stds?|stddev|inv_?std(dev)?|var|variance)|(.*\.)?spec_m(in|ax)",
    re.IGNORECASE,
)


def parse_dtype(name: str) -> DType:
    for dtype, spellings in _NAMES.items():
        if name.lower().removeprefix("torch.") in (dtype, *spellings):
            return DTYPES[dtype]
    raise PortamentoError(f"--dtype {name} is not offered", "Choose float32, float16 or bfloat16.")


def _is_a_vector(tensor: Tensor) -> bool:
    return tensor.size == max(tensor.shape, default=1)


def is_signal_constant(name: str, tensors: Mapping[str, Tensor]) -> bool:
    if _CONSTANT.fullmatch(name):
        return True
    if not _is_a_vector(tensors[name]) or "batch_stats" in name:  # where Flax keeps batch norm's
        return False
    module, dot, leaf = name.rpartition(".")
    scales_a_mean = leaf == "scale" and f"{module}{dot}mean" in tensors
    return scales_a_mean or _STATISTIC.fullmatch(name) is not None


def _differs(tensor: Tensor, dtype: DType) -> bool:
    return is_float(tensor.dtype) and tensor.dtype != dtype


def _vanishes_in_float16(tensor: Tensor) -> bool:
    """Only a scalar or a vector is read for this: epsilons, variances and scales are such, and cost little to read."""
    if not _is_a_vector(tensor):
        return False
    peaks = [np.abs(block.astype(FLOAT64)).max(initial=0) for block in tensor.blocks()]
    return bool(0 < np.max(peaks, initial=0) <= _ROUNDED_TO_ZERO)


def cast_weights(tensors: Mapping[str, Tensor], dtype: DType) -> Plan:
    plan = Plan()
    vanished = []
    for name, tensor in tensors.items():
        if not _differs(tensor, dtype) or is_signal_constant(name, tensors):
            plan.put((name,), {name: tensor}, "")
            continue
        plan.put((name,), {name: ops.cast(tensor, dtype, name)}, f"cast to {dtype}")
        if dtype == FLOAT16 and _vanishes_in_float16(tensor):
            vanished.append(name)
    if vanished:
        plan.notes.append(
            f"Too small for float16, and now all zero: {some(vanished)}. "
            "If one is an epsilon or a divisor, use --dtype bfloat16, which has the range of float32."
        )
    return plan


def uncast_notes(written: Mapping[str, Tensor], dtype: DType) -> list[str]:
    uncast = (name for name, tensor in written.items() if _differs(tensor, dtype))
    constants = [name for name in uncast if is_signal_constant(name, written)]
    return [f"Signal constants were not cast: {some(constants)}."] if constants else []
