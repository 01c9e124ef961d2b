"""Try the head counts and norm orders that a file leaves open, and keep the one that gives speech.

A wrong guess gives the same garbage on both sides of a port, so no comparison between them could find it.
"""

import re
from dataclasses import replace

import jiwer
import torch

from portamento import progress
from portamento.families.wav2vec2.config import Config
from portamento.families.wav2vec2.layouts import Naming
from portamento.families.wav2vec2.torch_load import stand_in, stand_in_state
from portamento.model import Assumption, Model
from portamento.model.facts import show
from portamento.speech.audio import Clip
from portamento.speech.ctc import greedy_text
from portamento.speech.features import network_inputs

SPEECH = 0.35
"""A transcript with at most this share of its letters wrong is speech."""
_CERTAIN = 0.9  # mean probability of the best label, on frames that aren't blank
_MOST_HEADS, _WIDEST_HEAD = 32, 256


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _candidates(model: Model) -> list[Config]:
    """The default first."""
    config = model.config
    counts = [n for n in range(1, _MOST_HEADS + 1) if config.width % n == 0 and 4 <= config.width // n <= _WIDEST_HEAD]
    heads = dict.fromkeys([config.heads, *(counts if model.assumes("heads") else ())])
    orders = [config.norm_first, *([not config.norm_first] if model.assumes("norm_first") else ())]
    return [replace(config, heads=count, norm_first=first) for first in orders for count in heads]


def infer_config(model: Model, naming: Naming, clip: Clip) -> Model:
    vocabulary, candidates, wanted = model.vocabulary, _candidates(model), _letters(clip.text or "")
    if vocabulary is None or not wanted or (len(candidates) == 1 and not model.assumes("vocabulary")):
        return model
    state = stand_in_state(model, naming)
    audio = torch.from_numpy(network_inputs(model.audio, [clip.samples])["audio"])
    heard = []
    with torch.no_grad(), progress.task("Trying settings on speech", len(candidates)) as advance:
        features = stand_in(model.config, state).feature_extractor(audio)
        for config in candidates:
            best, labels = stand_in(config, state).encode(features)[0].softmax(-1).max(-1)
            errors = float(jiwer.cer(wanted, _letters(greedy_text(labels.numpy(), vocabulary))))
            confidence = float(best[labels != vocabulary.blank].mean().nan_to_num())
            heard.append((errors, -confidence, config))
            advance(1)
            if len(heard) == 1 and errors == 0 and confidence > _CERTAIN:
                break
    errors, _, config = min(heard, key=lambda result: result[:2])

    def judged(assumption: Assumption) -> Assumption:
        if assumption.key not in ("heads", "norm_first", "vocabulary"):
            return assumption
        if errors > SPEECH:
            reason = f"{assumption.reason}; no candidate gave the words of {clip.name}"
            return replace(assumption, reason=reason, status="unconfirmed")
        confirmed = replace(assumption, reason=f"it gives the words of {clip.name}", status="confirmed")
        if assumption.key == "vocabulary":
            return confirmed
        value = getattr(config, assumption.key)
        return replace(confirmed, value=value, override=f"--set {assumption.key}={show(value)}")

    chosen = config if errors <= SPEECH else model.config
    return replace(model, config=chosen, assumptions=tuple(map(judged, model.assumptions)))
