"""What each constant of a program should hold, if it is a port of given weights.

A constant's place comes from the survey of the finished program, never from its name or from the code that built it.
"""

from collections.abc import Iterator

from portamento.families.wav2vec2.config import Config
from portamento.families.wav2vec2.coreml_files import buckets_by_pair
from portamento.families.wav2vec2.coreml_survey import EMBEDDING, Survey
from portamento.model import Account, Canonical, Divergence, Expected
from portamento.tensors import Checkpoint, Computed, Tensor, Tensors, ops


def _fault(name: str, evidence: str) -> Divergence:
    return Divergence(name.rpartition(".")[0], "different weights", evidence=(evidence,))


def _misfits(found: Survey, weights: Tensors) -> dict[str, Divergence]:
    """The places in the program that the source has nothing for, or something of another shape."""
    faults = {}
    for name, (constant, shape) in found.holders.items():
        if name not in weights:
            faults[name] = _fault(name, f"The program has {name}, as {constant}, and the reference has none.")
        elif weights[name].shape != shape:
            faults[name] = _fault(
                name, f"{name} is {weights[name].shape} in the reference, and {shape} in the program."
            )
    for name in (name for name in found.neutral if name not in weights):
        faults.setdefault(name, _fault(name, f"The program has a layer for {name}, and the reference has none."))
    return faults


def _expected(checkpoint: Checkpoint, constant: str, wanted: Tensor, *sources: str) -> Expected:
    stored = checkpoint[constant]
    laid_out = wanted if wanted.shape == stored.shape else ops.reshape(wanted, stored.shape)
    return Expected(constant, stored, laid_out, sources)


def _held(checkpoint: Checkpoint, found: Survey, fitting: Tensors) -> Iterator[Expected]:
    for name, (constant, _) in found.holders.items():
        if name not in found.packed and name in fitting:
            yield _expected(checkpoint, constant, fitting[name], name)
        elif found.packed.get(name) == 0:
            thirds = [name.replace("q_proj", f"{letter}_proj") for letter in "qkv"]
            if all(third in fitting for third in thirds):
                yield _expected(checkpoint, constant, ops.join([fitting[third] for third in thirds], 0), *thirds)


def _position_bias(table: Tensor, frames: int, config: Config) -> Tensor:
    """(heads, frames, frames), from WavLM's table of (buckets, heads)."""
    buckets = buckets_by_pair(frames, config.buckets, config.max_distance)
    return Computed((table.shape[1], frames, frames), table.dtype, lambda: table.read().T[:, buckets])


def _absent(found: Survey, weights: Tensors) -> dict[str, float]:
    """The source's tensors that the program does without, and the one value with which that is right."""
    neutral = {name: value for name, (_, value) in found.neutral.items()}
    biases = {name: 0.0 for name in weights if name.endswith(".conv.bias") and name not in found.holders}
    return {name: value for name, value in (biases | neutral).items() if name in weights}


def account(checkpoint: Checkpoint, found: Survey, source: Canonical) -> Account:
    weights = source.tensors
    faults = _misfits(found, weights)
    fitting = {name: tensor for name, tensor in weights.items() if name not in faults}
    expected = list(_held(checkpoint, found, fitting))
    if found.folded and EMBEDDING in weights:
        bias = _position_bias(weights[EMBEDDING], checkpoint[found.folded].shape[-1], source.config)
        if bias.size == checkpoint[found.folded].size:
            expected.append(_expected(checkpoint, found.folded, bias, EMBEDDING))
    left_out = []
    for name, value in _absent(found, weights).items():
        if (weights[name].read() == value).all():
            left_out.append(name)
        else:
            faults[name] = _fault(name, f"The program has no {name}, and the reference's is not all {value:g}.")
    return Account(expected, left_out, list(faults.values()))
