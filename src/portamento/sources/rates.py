"""The sample rate that a model of no known family states for itself."""

from collections.abc import Iterator, Mapping
from typing import Any

from portamento.backends.live import LiveArtifact
from portamento.model import Artifact
from portamento.tensors import Checkpoint

_KEYS = ("sample_rate", "sampling_rate", "samplerate", "SAMPLE_RATE", "sr", "fs")
_HOLDERS = ("config", "cfg", "hparams", "hyper_parameters")
_PLAUSIBLE = range(4_000, 384_001)


def _item(owner: Any, key: str) -> Any:
    return owner[key] if isinstance(owner, Mapping) and key in owner else getattr(owner, key, None)


def _stated_in(owner: Any) -> Iterator[int]:
    for holder in (owner, *(_item(owner, key) for key in _HOLDERS)):
        for value in (_item(holder, key) for key in _KEYS):
            digits = str(value).removesuffix(".0") if isinstance(value, (int, float, str)) else ""
            if digits.isdecimal() and int(digits) in _PLAUSIBLE:
                yield int(digits)


def _of_its_layers(artifact: LiveArtifact) -> Iterator[int]:
    """A front end's, such as a mel filter bank's, unless the audio is resampled before it."""
    runner = artifact.load().runner
    settings = [runner.settings(layer) for layer in runner.layers]
    yield from (one["orig_freq"] for one in settings if one.get("orig_freq") in _PLAUSIBLE)
    rates = {rate for one in settings for rate in _stated_in(one)}
    if len(rates) == 1:
        yield rates.pop()


def _rates(artifact: Artifact, stored: Checkpoint | None) -> Iterator[int]:
    if isinstance(artifact, LiveArtifact):
        yield from _stated_in(artifact.native())
        yield from _of_its_layers(artifact)
    if stored is not None:
        yield from _stated_in(stored.settings)


def stated_rate(artifact: Artifact, stored: Checkpoint | None) -> int | None:
    """From a live model's attributes, or else from the settings of the file that it is `stored` in."""
    return next(_rates(artifact, stored), None)
