"""Features, special ids and the rules for timestamps, against the libraries that define them."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import close

from portamento.families.whisper.config import Generation
from portamento.families.whisper.ids import ENGLISH_ONLY, LARGE_V3, MULTILINGUAL, ids_by_size
from portamento.families.whisper.search import allowed_scores
from portamento.model import Prompt
from portamento.speech.audio import bundled_clip
from portamento.speech.log_mel import LogMel, log_mel
from portamento.tasks import SEQ2SEQ


@pytest.mark.parametrize(("mels", "seconds"), [(80, 3.8), (128, 30), (80, 29.995), (80, 0.01), (80, 31)])
def test_the_features_are_those_of_transformers(mels, seconds):
    samples = np.resize(bundled_clip(16_000).samples[8000:], int(seconds * 16_000))
    wanted = transformers.WhisperFeatureExtractor(feature_size=mels)(samples, sampling_rate=16_000).input_features[0]
    close(log_mel(samples, LogMel(mels)), wanted)


@pytest.mark.parametrize(("size", "languages"), [(ENGLISH_ONLY, 99), (MULTILINGUAL, 99), (LARGE_V3, 100)])
def test_the_ids_are_those_of_openai_whisper(size, languages):
    from whisper.tokenizer import get_tokenizer

    real, ids = (
        get_tokenizer(size > ENGLISH_ONLY, num_languages=languages, language="zh", task="translate"),
        ids_by_size(size),
    )
    assert ids.opening(Prompt("zh", translate=True)) == list(real.sot_sequence_including_notimestamps)
    assert (ids.end, ids.previous, ids.no_speech) == (real.eot, real.sot_prev, real.no_speech)
    assert (ids.transcribe, ids.first_timestamp) == (real.transcribe, real.timestamp_begin)
    if ids.languages:
        assert ids.languages == dict(zip(real.all_language_codes, real.all_language_tokens, strict=True))


@given(st.integers(0, 2**32 - 1), st.floats(-12, 2))
def test_timestamps_follow_the_rules_of_transformers(seed, favour):
    random, ids = np.random.default_rng(seed), ids_by_size(MULTILINGUAL)
    config = transformers.GenerationConfig(
        no_timestamps_token_id=ids.no_timestamps, eos_token_id=ids.end, max_initial_timestamp_index=50
    )
    rules = transformers.generation.WhisperTimeStampLogitsProcessor(config, begin_index=1)
    written = []
    for _ in range(8):
        logits = random.standard_normal(MULTILINGUAL, np.float32) * 2
        logits[ids.first_timestamp :] += favour + 4 * random.standard_normal()
        wanted = rules(torch.tensor([[ids.start, *written]]), torch.from_numpy(logits)[None])[0].numpy()
        assert np.array_equal(allowed_scores(logits, written, True, ids, Generation()), wanted)
        written.append(int(wanted.argmax()))


def test_the_cost_counts_changed_tokens_unless_the_model_is_untrained():
    unsure = np.random.default_rng(0).standard_normal((20, 5000), np.float32)
    sure = unsure + 12 * np.eye(20, 5000, dtype=np.float32)
    changed = sure.copy()
    changed[:3, 100] = 20
    cost = SEQ2SEQ.cost([sure], [changed], None)
    assert (cost.labels, cost.fraction, cost.passed) == ("forced tokens", 0.15, False)
    cost = SEQ2SEQ.cost([unsure], [1.4 * unsure], None)
    assert (cost.measure, cost.fraction, cost.passed) == ("signal", pytest.approx(0.4), False)
