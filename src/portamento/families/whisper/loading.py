"""What every loaded Whisper model has in common, whatever runs it."""

import numpy as np

from portamento.families.whisper.config import Config
from portamento.families.whisper.runtime import FEATURES, TOKENS
from portamento.model import Assumption, Decoder, FrontEnd, LoadedModel, Runner
from portamento.tasks import SEQ2SEQ, SIGNAL


def as_loaded(
    runner: Runner, config: Config, decoder: Decoder | None, assumptions: tuple[Assumption, ...] = ()
) -> LoadedModel:
    """The runner takes FEATURES and TOKENS, and gives LOGITS. Without a decoder it can only be run on noise."""
    if decoder and config.hears_speech:
        front_end = FrontEnd(config.features.sample_rate)
        return LoadedModel(runner, SEQ2SEQ, front_end, assumptions=assumptions, decoder=decoder)
    shape = (1, config.features.mels, 2 * config.encoder.positions)
    example = {FEATURES: np.random.default_rng(0).standard_normal(shape, np.float32), TOKENS: np.array([[0, 1, 1]])}
    return LoadedModel(runner, SIGNAL, assumptions=assumptions, examples=(example,))
