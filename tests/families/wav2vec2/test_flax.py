import jax
import numpy as np
import pytest
import tiny
import torch
from flax import nnx
from support import close
from transformers.models.wavlm.modeling_wavlm import WavLMAttention

import portamento
from portamento.backends.flax.compiling import compiling_quickly
from portamento.families import FAMILIES
from portamento.families.wav2vec2.config import Config
from portamento.formats.reading import open_checkpoint
from portamento.model import LoadOptions, Overrides


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flax")
    source = tiny.torchaudio_file(folder / "model.pt", norm="group")
    portamento.convert(source, folder / "port", "flax", verify=False)
    return tiny.torchaudio_model(norm="group"), portamento.load_model(folder / "port")


def test_a_clip_gives_the_same_in_a_padded_batch_as_alone_even_with_group_norm(models):
    audio = np.random.default_rng(0).standard_normal((2, 9000), np.float32)
    alone = models[0](torch.from_numpy(audio[1:, :5001]))[0][0].detach()
    close(models[1](audio, [9000, 5001])[1, : len(alone)], alone)


def test_other_lengths_compile_nothing(models):
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    models[1](np.zeros((1, 17_000), np.float32))
    assert any("backend_compile" in event for event in compiled)
    compiled.clear()
    for samples in range(17_500, 24_000, 700):
        models[1](np.zeros((1, samples), np.float32))
    assert not any("backend_compile" in event for event in compiled)


def test_an_earlier_call_leaves_the_taps_of_the_next_in_place(tmp_path):
    portamento.convert(tiny.torchaudio_file(tmp_path / "model.pt"), tmp_path / "port", "flax", verify=False)
    family = FAMILIES["wav2vec2"]
    runner = family.loaded(family.read(open_checkpoint(tmp_path / "port"), LoadOptions()), None).runner
    audio, heard = np.random.default_rng(0).standard_normal((1, 6000), np.float32), {}
    outputs = runner.run({"audio": audio}, heard.__setitem__, Overrides(earlier=({"audio": -audio},)))
    assert np.array_equal(heard["lm_head"], outputs["logits"]) and "lm_head#2" not in heard


def test_gradients_are_torchs(models):
    audio = np.random.default_rng(0).standard_normal((1, 6000), np.float32)
    with compiling_quickly():
        found = nnx.jit(nnx.grad(lambda model: (model(audio) ** 2).mean()))(models[1])
    models[0](torch.from_numpy(audio))[0].square().mean().backward()
    expected = models[0].feature_extractor.conv_layers[0].conv.weight.grad
    close(found["wav2vec2"]["feature_extractor"]["conv_layers"][0]["conv"]["kernel"][...].T, expected, 1e-5)


@pytest.mark.parametrize(("buckets", "distance"), [(320, 800), (32, 128), (16, 20), (64, 256)])
def test_position_buckets_are_those_of_transformers(buckets, distance):
    config = Config(
        "wavlm", (1,), (1,), (1,), False, "group", 8, 1, 1, 8, 1, 1, False, buckets=buckets, max_distance=distance
    )
    expected = WavLMAttention(8, 1, 0, buckets, distance)._relative_positions_bucket(torch.arange(-1999, 2000))
    assert config.bucket_table(2000).tolist() == expected.tolist()
