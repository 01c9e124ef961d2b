"""Whether a model generates audio, going by what it takes and gives.

A voice, a vocoder and a codec do. An enhancer doesn't: it is meant to keep its input's waveform, phase and all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from portamento.model import Arrays, Runner
from portamento.model.randomness import stilled
from portamento.tasks.audio import GeneratedAudio
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import numeric, size_of
from portamento.verification.probe.trying import outputs_on
from portamento.verification.timing import is_waveform, main_input

Call = tuple[Arrays, Arrays]
"""A model's inputs, and its outputs on them."""

_LEAST_UPSAMPLING = 4  # samples for each frame or token
_LEAST_FIXED_SAMPLES = 1024
_LONGEST_EMBEDDING = 4096
_FULL_SCALE = 2.0  # with room for a model that doesn't clip
_SELF_LIKE = 0.3  # a correlation that the entries of an embedding don't have with each other at any distance
_AS_LOUD = 2.0  # times, either way


def _samples(values: Array) -> int:
    """0 unless it has one long axis, and at most two channels beside the batch."""
    if not values.ndim or not values.size or not (is_float(values.dtype) or values.dtype == np.int16):
        return 0
    axis = int(np.argmax(values.shape))
    items = len(values) if axis else 1
    return values.shape[axis] if values.size <= 2 * items * values.shape[axis] else 0


def _looks_like_audio(values: Array, fed: Array) -> bool:
    """For an output of one length, which could as well be an embedding or scores."""
    if _samples(values) < _LEAST_FIXED_SAMPLES or (is_float(values.dtype) and size_of(values).peak > _FULL_SCALE):
        return False
    whole_hops = any(steps > 1 and _samples(values) % steps == 0 for steps in fed.shape)
    if whole_hops and _samples(values) > _LONGEST_EMBEDDING:
        return True
    samples = np.moveaxis(numeric(values), int(np.argmax(values.shape)), -1).ravel().astype(np.float64)
    likeness = np.fft.irfft(np.abs(np.fft.rfft(samples - samples.mean(), 2 * samples.size)) ** 2)
    return bool(np.abs(likeness[1 : samples.size // 4]).max() > _SELF_LIKE * likeness[0])


def _is_upsampled(fed: Sequence[Array], given: Sequence[Array]) -> bool:
    """Whether an output is audio that was made from these frames or tokens."""
    lengths = [_samples(values) for values in given]
    if not all(lengths) or len({values.ndim for values in fed}) > 1:
        return False
    varied = [axis for axis in range(fed[0].ndim) if len({values.shape[axis] for values in fed}) > 1]
    if len(set(lengths)) == 1:
        only_batch_varied = set(varied) <= {0}
        return only_batch_varied and fed[0].size > 1 and _looks_like_audio(given[0], fed[0])
    steps = [max(values.shape[axis] for axis in varied) if varied else max(values.shape, default=1) for values in fed]
    return all(length >= _LEAST_UPSAMPLING * count for length, count in zip(lengths, steps, strict=True))


def _are_codes(values: Array) -> bool:
    """Neither flags nor each item's length."""
    return values.dtype.kind in "iu" and values.ndim > 1 and values.size > len(values) and bool(values.max() > 1)


def generated_audio(
    calls: Sequence[Call], input_names: Mapping[str, str], order: Sequence[str]
) -> GeneratedAudio | None:
    """From calls of ordinary use, of several lengths if it takes them. `order` gives each output its position."""
    inputs, outputs = calls[0]
    main = main_input(inputs, input_names)
    names = [name for name in order if all(name in given for _, given in calls)]
    fed = [given[main] for given, _ in calls if main in given]
    if len(fed) < len(calls) or not fed[0].ndim:
        return None
    heard = is_waveform(fed[0], int(np.argmax(fed[0].shape)))
    if heard:
        audio = [name for name in names if 2 * _samples(outputs[name]) > max(fed[0].shape)]
    else:
        audio = [name for name in names if _is_upsampled(fed, [given[name] for _, given in calls])]
    coded = any(_are_codes(outputs[name]) for name in names if name not in audio)
    if not audio or (heard and not coded):
        return None
    from_tokens = fed[0].dtype.kind in "iu"
    return GeneratedAudio(tuple(map(order.index, audio)), coded or from_tokens, from_tokens)


def with_noise_settled(task: GeneratedAudio, runner: Runner, inputs: Arrays, waveform: str) -> GeneratedAudio:
    """Noise is stilled only where there is some, and where the audio isn't made of it."""
    if not task.without_noise:
        return task
    usual = outputs_on(runner, inputs)
    with stilled():
        still = outputs_on(runner, inputs)
    if usual is None or still is None or np.array_equal(usual[waveform], still[waveform]):
        return replace(task, without_noise=False)
    levels = [size_of(outputs[waveform]).rms for outputs in (usual, still)]
    return replace(task, without_noise=max(levels) <= _AS_LOUD * min(levels))
