"""Find out whether a model with no known front end takes a waveform, and in what shape and length."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from portamento.model import Arrays, Runner
from portamento.speech.audio import around_the_peak
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.verification.probe.made import Signature
from portamento.verification.probe.trying import accepts
from portamento.verification.runs import Replay

_FEATURES = re.compile(
    r"feat|mel|fbank|spec(?!ial)|stft|mfcc|emb|latent|token|ids$|f0|pitch|pixel|image", re.IGNORECASE
)
_WAVEFORM = re.compile(r"wav|audio|speech|pcm|samples|signal|input_values", re.IGNORECASE)

Shaping = Callable[[Array], Arrays]
"""From (samples,) audio to all that a model takes."""
Layout = tuple[int, ...]
"""A shape, with -1 for the samples."""
_LAYOUTS: tuple[Layout, ...] = ((1, -1), (1, 1, -1), (-1,), (1, -1, 1))

_LEAST_SAMPLES = 128  # a shorter axis holds channels
_MOST_CHANNELS = 4096  # a longer one doesn't
_USUAL_STRIDES = 2560  # a multiple of 160, 256, 320 and 512
_USUAL_SECONDS = (1, 2, 3, 4, 5, 10, 0.5)
_USUAL_FRAMES = (512, 576, 256, 480, 1024)
_ODD_SAMPLES = 137
_FEATURE_SHAPES = ((1, 80, 101), (1, 101, 80))


@dataclass(frozen=True)
class Feed:
    inputs: Shaping
    fixed: int | None = None
    """The only number of samples that it is known to take."""
    multiple: int = 1
    """What the number of samples has to be a multiple of."""


def _names_features(name: str) -> bool:
    return bool(_FEATURES.search(name))


def declared_samples(signature: Signature, runners: Sequence[Runner], insist: bool = False) -> tuple[int, int] | None:
    """The axis of the samples in a graph's main input, and their number, or 0 if that is free. None for features."""
    name, declared = signature.main, signature.inputs[signature.main]
    shape = declared.shape
    if not 0 < len(shape) <= 3 or not (is_float(declared.dtype) or declared.dtype.name == "int16"):
        return None
    axes = [axis for axis, length in enumerate(shape) if length != 1 and (axis or len(shape) == 1)]
    axes = [axis for axis in axes if shape[axis]] or axes[-1:]
    if len(axes) != 1:
        return None
    axis, samples = axes[0], shape[axes[0]] or 0
    if insist:
        return axis, samples
    frames_of_features = samples and None in shape[1:] and not (samples > _MOST_CHANNELS or _WAVEFORM.search(name))
    if _names_features(name) or 0 < samples < _LEAST_SAMPLES or frames_of_features:
        return None
    if 0 < samples <= _MOST_CHANNELS and not _WAVEFORM.search(name):
        # One vector of features goes into a layer that is as wide as it is.
        weights = (tensor.shape for runner in runners for tensor in runner.weights().values())
        if any(samples in sizes for sizes in weights if len(sizes) > 1):
            return None
    return axis, samples


def _for_a_graph(signature: Signature, axis: int, sample_rate: int, at_rest: bool) -> Iterator[Shaping]:
    declared = signature.inputs[signature.main]
    shape = tuple(-1 if place == axis else length or 1 for place, length in enumerate(declared.shape))

    def inputs(layout: Layout, samples: Array) -> Arrays:
        # Each item of a fixed batch gets other audio, or items that mix would not show.
        items = np.stack([np.roll(samples, item * samples.size // layout[0]) for item in range(abs(layout[0]))])
        audio = items.reshape(layout)
        if not is_float(declared.dtype):
            audio = np.round(np.clip(audio, -1, 1) * 32767).astype(declared.dtype)
        return signature.around(audio, samples.size, sample_rate, at_rest)

    yield partial(inputs, shape)
    if len(shape) == 3:  # the other model may have its channels at the other end
        yield partial(inputs, (shape[0], shape[2], shape[1]))


def _for_a_live_model(reference: Runner) -> Iterator[Shaping]:
    def inputs(layout: Layout, with_lengths: bool, samples: Array) -> Arrays:
        return {"0": samples.reshape(layout)} | ({"1": np.array([samples.size])} if with_lengths else {})

    second = reference.input_names({"0": np.zeros(1), "1": np.zeros(1)})["1"]
    for with_lengths in (False, True) if "len" in second.lower() else (False,):
        yield from (partial(inputs, layout, with_lengths) for layout in _LAYOUTS)


def _takes_features(runner: Runner) -> bool:
    """A model that reads features as a picture also runs on a picture that is one row of samples."""
    name = runner.input_names({"0": np.zeros(1)})["0"]
    if _names_features(name) or _WAVEFORM.search(name):
        return _names_features(name)
    if not any(len(tensor.shape) == 4 for tensor in runner.weights().values()):
        return False
    random = np.random.default_rng(0)
    return any(accepts(runner, {"0": random.random(shape, np.float32)}) for shape in _FEATURE_SHAPES)


def find_feed(
    runners: Sequence[Runner],
    signature: Signature | None,
    speech: Array,
    sample_rate: int,
    samples: int | None,
    at_rest: bool,
) -> Feed | None:
    """None unless the reference, which is the first of `runners`, takes a waveform.

    With `samples`, the user has said that it does, and how many.
    """
    reference = runners[0]
    lengths = [int(seconds * sample_rate) for seconds in _USUAL_SECONDS]
    if signature:
        if (declared := declared_samples(signature, runners, insist=bool(samples))) is None:
            return None
        axis, fixed = declared
        samples = fixed or samples
        feeds = list(_for_a_graph(signature, axis, sample_rate, at_rest))
        lengths = [*signature.defaults.get(signature.main, ())[axis : axis + 1], *lengths, *_USUAL_FRAMES]
    elif not samples and any(map(_takes_features, runners)):
        return None
    else:
        feeds = list(_for_a_live_model(reference))
    if isinstance(reference, Replay):  # which runs only on what it was traced on
        traced = next(iter(reference.runs[0].case.inputs.values()))
        shaping = next((feed for feed in feeds if _same_layout(feed(speech), traced)), None)
        return shaping and Feed(shaping, samples)

    def taken(feed: Shaping, length: int) -> bool:
        return accepts(reference, feed(around_the_peak(speech, length)))

    if samples:
        return next((Feed(feed, samples) for feed in feeds if taken(feed, samples)), None)
    first = next(_feeds(feeds, taken, lengths, sample_rate), None)
    if first is None:
        return None
    # Of the shapes that the reference takes, the port may take only one.
    trial = around_the_peak(speech, first.fixed or _brief(sample_rate, first.multiple))
    if accepts(runners[-1], first.inputs(trial)):
        return first
    suited = (feed for feed in feeds if taken(feed, trial.size) and accepts(runners[-1], feed(trial)))
    return replace(first, inputs=next(suited, first.inputs))


def trial_inputs(
    runners: Sequence[Runner], signature: Signature | None, speech: Array, sample_rate: int, samples: int | None
) -> Arrays | None:
    """The likeliest way to feed it speech, for showing why that failed. None for a model that takes features."""
    if signature is None:
        named = not samples and any(map(_takes_features, runners))
        return None if named else {"0": around_the_peak(speech, samples or sample_rate)[None]}
    if (declared := declared_samples(signature, runners, insist=bool(samples))) is None:
        return None
    shaping = next(_for_a_graph(signature, declared[0], sample_rate, at_rest=True))
    return shaping(around_the_peak(speech, declared[1] or samples or sample_rate))


def _brief(sample_rate: int, multiple: int) -> int:
    """About three seconds, and no whole number of them."""
    return (3 * sample_rate + _ODD_SAMPLES) // multiple * multiple


def _feeds(
    feeds: list[Shaping],
    taken: Callable[[Shaping, int], bool],
    lengths: list[int],
    sample_rate: int,
) -> Iterator[Feed]:
    """Those that the reference takes, with the one that cuts the least from a recording first."""
    for multiple, feed in product((1, _USUAL_STRIDES, sample_rate), feeds):
        length = _brief(sample_rate, multiple)
        if taken(feed, length) and taken(feed, length + multiple):
            yield Feed(feed, multiple=multiple)
    for length, feed in product(lengths, feeds):
        if taken(feed, length):
            yield Feed(feed, length)


def _same_layout(inputs: Arrays, traced: Array) -> bool:
    audio = next(iter(inputs.values()))
    return audio.ndim == traced.ndim and np.argmax(audio.shape) == np.argmax(traced.shape)
