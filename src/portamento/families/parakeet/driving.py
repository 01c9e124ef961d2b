"""What every form of a model is fed and gives, whichever library or runtime runs it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from portamento.errors import PortamentoError, some
from portamento.model import Arrays, CannotRun, Case, LoadedModel, Part, Runner, Setting, Vocabulary
from portamento.model.transducer import ENCODED, OwnLimit, Transducer, TransducerRules
from portamento.speech.features import network_inputs
from portamento.speech.nemo_mel import NemoMel
from portamento.speech.transducing import decide, written
from portamento.tasks import CTC, SIGNAL
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32, is_float

CTC_OUTPUT = "ctc_log_probs"
FRAME_COUNTS = "encoder_lengths"
DECODER = "predictor and joint"
FACTOR = "subsampling_factor"
"""A setting that every form has, by which a trace is known to be of this family."""

# The logits are (frames, tokens, labels), so few of each are kept.
_MOST_FRAMES, _MOST_TOKENS, _LEAST_TOKENS = 6, 60, 8


def auxiliary_outputs(heads: Collection[str]) -> frozenset[str]:
    """A graph gives only what its one head needs."""
    return frozenset({CTC_OUTPUT} if "transducer" in heads else {ENCODED, FRAME_COUNTS})


def decoding_settings(factor: int, rules: TransducerRules | None, presumed: bool = False) -> dict[str, Setting]:
    """With `presumed`, its files state no limit of tokens on a frame."""
    settings = {FACTOR: Setting("decoding", factor)}
    if rules:
        settings["durations"] = Setting("decoding", list(rules.durations))
        settings["max_symbols"] = Setting("decoding", rules.most_symbols, presumed)
    return settings


def _first_of(inputs: Mapping[str, Array], *names: str) -> Array | None:
    return next((inputs[name] for name in names if name in inputs), None)


def _lengths(given: Array | None, shape: tuple[int, ...], least: int) -> Array:
    if given is None:
        given = np.full(shape[0], shape[1])
    lengths = (given.sum(axis=1) if given.shape == shape[:2] else given).astype(np.int64)
    if lengths.shape != shape[:1] or not lengths.size or not least <= lengths.min() <= lengths.max() <= shape[1]:
        raise PortamentoError(
            f"the lengths {lengths.tolist()} don't fit inputs of shape {shape}",
            f"Each item needs from {least} up to the batch's length.",
        )
    return lengths


def check_inputs(features: NemoMel, inputs: Arrays) -> Arrays:
    """They may have our names, transformers' or NeMo's."""
    feats = _first_of(inputs, "feats", "input_features", "0")
    if (signal := inputs.get("audio_signal")) is not None and signal.ndim == 3:
        feats = signal.swapaxes(1, 2)
    given = _first_of(inputs, "feats_lengths", "attention_mask", "length", "lengths", "1")
    if feats is None and (audio := inputs.get("audio")) is not None and audio.ndim == 2 and is_float(audio.dtype):
        lengths = _lengths(given, audio.shape, features.least_samples)
        return network_inputs(features.front_end(), [item[:n] for item, n in zip(audio, lengths, strict=True)])
    if feats is None or feats.ndim != 3 or feats.shape[2] != features.mels or not is_float(feats.dtype):
        found = some(f"{name} {array.shape}" for name, array in inputs.items())
        raise PortamentoError(
            f"the inputs need `feats`, floats of shape (batch, time, {features.mels}), and have {found}",
            "`feats_lengths` is optional. Or give `audio` of shape (batch, samples), and `lengths`.",
        )
    lengths = _lengths(given, feats.shape, 1)
    real = np.arange(feats.shape[1]) < lengths[:, None]
    return {"feats": np.where(real[..., None], feats, 0).astype(FLOAT32), "feats_lengths": lengths}


def _decoder_cases(transducer: Transducer, own_cases: Callable[[], list[Case]]) -> list[Case]:
    """The model's own tokens on speech; one step, as runtimes take them; and a batch from the middle of a text."""
    rules, random = transducer.rules, np.random.default_rng(0)
    case = next(case for case in own_cases() if not case.items and not case.excerpt)
    encoded = transducer.runner.run(case.inputs)[ENCODED][0]
    tokens: list[int] = []
    with suppress(CannotRun):  # the comparison will say where
        tokens = written(decide(transducer, [encoded]), rules.blank)[:_MOST_TOKENS]
    tokens += random.integers(rules.labels - 1, size=max(_LEAST_TOKENS - len(tokens), 0)).tolist()
    frames = encoded[:: -(-len(encoded) // _MOST_FRAMES)]
    layers, width = rules.state_shape

    def states(batch: int, scale: float) -> Arrays:
        return {name: scale * random.standard_normal((layers, batch, width), FLOAT32) + 0 for name in "hc"}

    whole = {ENCODED: frames[None], "targets": np.array([[rules.blank, *tokens]])} | states(1, 0.0)
    step = {ENCODED: frames[None, :1], "targets": np.array([tokens[:1]])} | states(1, 0.3)
    batch = {ENCODED: np.stack([frames, frames[::-1]]), "targets": np.array([tokens[:3], tokens[3:6]])} | states(2, 0.3)
    return [
        Case(f"{case.name}, the reference's tokens", whole),
        Case("one step from a state", step, variation="state", extreme=True),
        Case("a batch of texts", batch, variation="batch", extreme=True),
    ]


def loaded_model(
    runner: Runner,
    features: NemoMel,
    factor: int,
    vocabulary: Vocabulary | None,
    rules: TransducerRules | None,
    ctc: bool,
    own_limit: OwnLimit | None,
) -> LoadedModel:
    transducer = Transducer(runner, rules, own_limit) if rules else None
    return LoadedModel(
        runner,
        CTC if ctc else SIGNAL,
        features.front_end(),
        features.least_samples,
        vocabulary,
        check_inputs=partial(check_inputs, features),
        hop_samples=features.hop_samples * factor,
        parts={DECODER: Part(runner, partial(_decoder_cases, transducer), separate=True)} if transducer else {},
        transducer=transducer,
    )
