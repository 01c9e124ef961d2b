import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["PORTAMENTO_DEBUG"] = "1"  # an unexpected exception must fail a test, not pass as exit status 2
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    from support import SHARED

    if not SHARED.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"{SHARED} is missing, and CI must not pass without it")
        pytest.skip("the right answers in ../shared/data are not here")
    return SHARED


@pytest.fixture(scope="session")
def real_960h():
    from portamento.formats.hub import locate

    return locate("facebook/wav2vec2-base-960h")


@pytest.fixture(scope="session")
def short_speech(tmp_path_factory):
    """Half a second of the bundled clip, for tests that don't need words."""
    import soundfile

    from portamento.speech.audio import bundled_clip

    path = tmp_path_factory.mktemp("audio") / "short.wav"
    soundfile.write(path, bundled_clip(16_000).samples[4000:12_000], 16_000)
    return path


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    from pupil import train

    return train(tmp_path_factory.mktemp("learned"))


@pytest.fixture(scope="session")
def narrow_whisper(tmp_path_factory):
    """Random, with the multilingual vocabulary. Copy it before changing it."""
    from testbed.whisper_models import narrow

    return narrow(tmp_path_factory.mktemp("narrow_whisper"))


@pytest.fixture(scope="session")
def tuned_whisper(tmp_path_factory):
    """The real whisper-tiny, with weights that float16 can't hold. Copy it before changing it."""
    from testbed.whisper_models import fine_tuned

    return fine_tuned(tmp_path_factory.mktemp("tuned_whisper"))
