"""The networks of a WeNet model that an export may keep in files of their own, and the settings around them."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from portamento.families.wenet.config import IGNORE
from portamento.model import PLAIN, Arrays, Case, Overrides, Part, Runner, Setting, Tap
from portamento.model.altered import Altered
from portamento.speech.ctc import log_softmax
from portamento.speech.features import pad
from portamento.verification.streams import STREAM

DECODER = "decoder"
WHOLE = "whole utterances"

AUXILIARY = frozenset(
    {"encoder_out", "att_cache", "cnn_cache", "decoder_logits", "r_decoder_logits", "loss", "loss_ctc", "loss_att"}
)
"""Every output but `ctc_log_probs`. No runtime's graphs have them all."""

_HYPOTHESIS_LENGTHS = (7, 3, 0)
_MEMORY_FRAMES = 40


class DecoderScores(Altered):
    """The decoders' results as log-probabilities, on real steps only: the runtime pads with other tokens."""

    def __init__(self, model: Runner, reverse_weight: float) -> None:
        super().__init__(model)
        self._used = ["decoder_logits", "r_decoder_logits"] if reverse_weight else ["decoder_logits"]

    @property
    def auxiliary(self) -> Collection[str]:  # type: ignore[override]
        return ()

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        steps = np.arange(inputs["targets"].shape[1] + 1)
        real = (steps <= inputs["target_lengths"][:, None])[..., None]
        outputs = super().run(inputs, None, overrides)
        return {name: log_softmax(values) * real for name, values in outputs.items() if name in self._used}


def decoder_part(model: Runner, units: int, width: int, reverse_weight: float, separate: bool) -> Part:
    def cases(_: Callable[[], list[Case]]) -> list[Case]:
        random = np.random.default_rng(0)
        targets, lengths = pad([random.integers(units, size=count) for count in _HYPOTHESIS_LENGTHS], IGNORE)
        hidden = random.standard_normal((1, _MEMORY_FRAMES, width), np.float32)
        return [Case("three hypotheses", {"encoder_out": hidden, "targets": targets, "target_lengths": lengths})]

    return Part(DecoderScores(model, reverse_weight), cases, separate)


def _features_only(inputs: Arrays) -> Arrays:
    """A stream is heard as one utterance."""
    if STREAM in inputs:
        return {"feats": inputs[STREAM], "feats_lengths": np.array([inputs[STREAM].shape[1]])}
    return {name: inputs[name] for name in ("feats", "feats_lengths")}


def _with_a_shorter_item(case: Case) -> list[Case]:
    """A cut of the case, and the two as a padded batch."""
    feats = case.inputs["feats"][0]
    cut = feats[: len(feats) * 3 // 5]
    alone = {"feats": cut[None], "feats_lengths": np.array([len(cut)])}
    shorter = Case(f"{case.name}, cut", alone, variation="length", length=len(cut))
    both = dict(zip(("feats", "feats_lengths"), pad([feats, cut], 0), strict=True))
    return [shorter, Case("a padded batch", both, (case.name, shorter.name), "batch", length=len(feats))]


def whole_part(model: Runner, separate: bool) -> Part:
    """The encoder and the CTC head on whole utterances, and on a padded batch."""

    def cases(own_cases: Callable[[], list[Case]]) -> list[Case]:
        given = own_cases()
        whole = [
            replace(case, inputs=_features_only(case.inputs), earlier=tuple(map(_features_only, case.earlier)))
            for case in given
        ]
        if STREAM not in given[0].inputs:
            return whole
        # The reference is an export too, and its own cases are single streams.
        whole = [replace(case, name=f"{case.name.removesuffix(', streamed')}, whole") for case in whole]
        return whole + _with_a_shorter_item(whole[0])

    return Part(model, cases, separate)


def decoding_settings(sos: int, eos: int, reverse_weight: float, presumed: Collection[str] = ()) -> dict[str, Setting]:
    """What rescoring goes by. A model with no decoder has none of these."""
    values = {"sos": sos, "eos": eos, "reverse_weight": reverse_weight}
    return {key: Setting("decoding", value, key in presumed) for key, value in values.items()}
